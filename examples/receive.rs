//! Receives flows and prints what arrives: `cargo run --example receive -- DOMAIN`

use std::time::Duration;

use twinlane::replicate::{Options, Target};
use twinlane::ring::Domain;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let domain = Domain::create(std::env::args().nth(1).ok_or("give a domain")?)?;
    let mut target = Target::new(domain, Options::default())?;
    target.listen(&"tcp://127.0.0.1:0".parse()?)?;
    target.listen(&"tcp://127.0.0.1:0".parse()?)?;
    println!("send to {}", target.info());
    loop {
        if let Some(arrival) = target.read(Duration::from_secs(1))? {
            println!("{arrival:?}");
        }
    }
}
