//! Mirrors a domain to a receiver: `cargo run --example mirror -- DOMAIN LEG,LEG`

use std::time::Duration;

use twinlane::replicate::{Initiator, Mirror, Options};
use twinlane::ring::Domain;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, domain, legs] = &std::env::args().collect::<Vec<_>>()[..] else {
        Err("give a domain and legs")?
    };
    let mut initiator = Initiator::new(Options::default())?;
    initiator.add_target(&legs.parse()?)?;
    let mut mirror = Mirror::new(Domain::open(domain)?, initiator)?;
    loop {
        mirror.progress(Duration::from_secs(1))?;
    }
}
