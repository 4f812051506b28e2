//! Cyphal, in memory beside canadensis and through sockets beside a call for each datagram.
//!
//! `cargo bench --bench messages -- [udp|can|fd|codecs|sockets]`

mod codecs;
mod memory;
mod peer;
mod sockets;

use std::time::{Duration, Instant};

const SIZES: [usize; 7] = [8, 64, 333, 1024, 5000, 64 << 10, 1 << 20];
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(15);

/// A way to carry frames, with its MTU.
#[derive(Clone, Copy, PartialEq)]
enum Bus {
    Udp,
    Can,
    Fd,
}

/// Moves one transfer, and says whether it was delivered.
type Case = Box<dyn FnMut() -> bool>;

/// The median nanoseconds for each case. They take turns, as the machine's speed drifts. One that
/// loses transfers has no time.
fn race(cases: &mut [Case]) -> Vec<Option<f64>> {
    let mut times = vec![Some(Vec::new()); cases.len()];
    for _ in 0..ROUNDS {
        for (case, times) in cases.iter_mut().zip(&mut times) {
            let (started, mut count, mut all) = (Instant::now(), 0, true);
            while started.elapsed() < ROUND {
                let batch = count / 8 + 1;
                (0..batch).for_each(|_| all &= case());
                count += batch;
            }
            times.iter_mut().for_each(|times| {
                times.push(started.elapsed().as_nanos() as f64 / f64::from(count))
            });
            times.take_if(|_| !all);
        }
    }
    times.into_iter().map(|times| times.map(median)).collect()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn text(value: Option<f64>, digits: usize) -> String {
    value.map_or("lost".into(), |value| format!("{value:.digits$}"))
}

fn main() {
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let wanted = |name: &str| only.as_ref().is_none_or(|only| only == name);
    println!(
        "| Bus | Bytes | TX / RX, ns | Two interfaces | Queued TX | canadensis | Times faster |\n|---|---|---|---|---|---|---|"
    );
    for (name, bus) in [("udp", Bus::Udp), ("can", Bus::Can), ("fd", Bus::Fd)]
        .into_iter()
        .filter(|(name, _)| wanted(name))
    {
        for size in SIZES {
            let payload: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
            let recording = memory::record(bus, &payload);
            let mut cases = Vec::new();
            for interfaces in [1, 2] {
                cases.extend([
                    memory::send(bus, interfaces, &payload),
                    memory::receive(bus, interfaces, size, &recording),
                ]);
            }
            cases.extend([peer::send(bus, &payload), peer::receive(bus, size, &recording)]);
            cases.push(memory::queue(bus, 1, &payload));
            let times = race(&mut cases);
            let pair = |pair: &[Option<f64>], digits| {
                format!("{} / {}", text(pair[0], digits), text(pair[1], digits))
            };
            let ratios = [0, 1].map(|way| Some(times[4 + way]? / times[way]?));
            println!(
                "| {name} | {size} | {} | {} | {} | {} | {} |",
                pair(&times[..2], 0),
                pair(&times[2..], 0),
                text(times[6], 0),
                pair(&times[4..], 0),
                pair(&ratios, 1)
            );
        }
    }
    if wanted("codecs") {
        codecs::report();
    }
    if wanted("sockets") {
        sockets::report();
    }
}
