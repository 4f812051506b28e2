//! Publishes on two NICs at once: `cargo run --example publish --features postcard -- ADDRESS ADDRESS`

use std::time::Duration;

use twinlane::codec::Postcard;
use twinlane::media::Instant;
use twinlane::media::udp::{Config, Udp};
use twinlane::message::{Node, Protocol, Publisher};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut node = Node::new(Some(42))?;
    for address in std::env::args().skip(1) {
        node.add_interface(Protocol::Udp, Udp::open(Config::multicast(address.parse()?))?)?;
    }
    let mut publisher = Publisher::<(&str, u32), Postcard>::new(1234, 64);
    for count in 0..100 {
        publisher.publish(&mut node, Instant::now(), &("hello", count))?;
        node.poll(Instant::now());
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
