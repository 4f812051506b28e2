//! The live table of `send` and `receive`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Instant;

use bytesize::ByteSize;
use twinlane::replicate::{FlowState, FlowStatus, LegAddress, PeerId, Status};
use twinlane::ring::Uuid;

use crate::monitor::leg_state;
use crate::output::{inert, millis, or_dash, table};

/// Remembers the bytes of each flow at the last drawing, and when that was.
#[derive(Default)]
pub struct Screen(BTreeMap<(Uuid, Option<PeerId>), (u64, Instant)>);

impl Screen {
    /// Draws over the last drawing. What matters most comes first, as the rest may not fit.
    pub fn draw(&mut self, listening: &[LegAddress], status: &Status) {
        let mut text: String =
            listening.iter().map(|leg| format!("listening on {}\n", inert(leg))).collect();
        text += &(summary(status) + "\n" + &legs(status) + "\n" + &self.flows(status));
        let size = rustix::termios::tcgetwinsize(io::stderr())
            .ok()
            .filter(|size| size.ws_row > 1 && size.ws_col > 1);
        let (rows, columns) =
            size.map_or((24, 80), |size| (usize::from(size.ws_row), usize::from(size.ws_col)));
        let line = |line: &str| line.chars().take(columns - 1).collect::<String>() + "\x1b[K\n";
        let _ = write!(
            io::stderr(),
            "\x1b[H{}\x1b[J",
            text.lines().take(rows - 1).map(line).collect::<String>()
        );
    }

    fn flows(&mut self, status: &Status) -> String {
        let now = status
            .flows
            .iter()
            .map(|flow| ((flow.id, flow.peer), (flow.bytes, Instant::now())))
            .collect();
        let before = std::mem::replace(&mut self.0, now);
        let mut flows: Vec<_> = status.flows.iter().collect();
        flows.sort_by_key(|flow| flow.state == FlowState::Protected);
        let rows = flows.into_iter().map(|flow| {
            let rate = before.get(&(flow.id, flow.peer)).map(|(bytes, at)| {
                format!(
                    "{:.1}",
                    flow.bytes.saturating_sub(*bytes) as f64 * 8e-6 / at.elapsed().as_secs_f64()
                )
            });
            let [delivered, invalid, lost] =
                [flow.tally.delivered, flow.tally.invalid, flow.tally.lost].map(|n| n.to_string());
            let (name, state, latency) =
                (name(flow), flow.state.to_string(), millis(flow.latency_us.into()));
            [
                or_dash(flow.peer),
                name,
                state,
                or_dash(rate),
                latency,
                lost,
                invalid,
                delivered,
                flow.id.to_string(),
            ]
        });
        table(
            ["PEER", "FLOW", "STATE", "MBIT/S", "LATENCY", "LOST", "INVALID", "DELIVERED", "ID"],
            rows,
        )
    }
}

fn name(flow: &FlowStatus) -> String {
    if flow.label.is_empty() {
        flow.id.to_string()[..8].into()
    } else {
        flow.label.chars().take(16).collect()
    }
}

fn summary(status: &Status) -> String {
    let mut states = BTreeMap::new();
    status.flows.iter().for_each(|flow| *states.entry(flow.state.to_string()).or_insert(0) += 1);
    let counts: String = states.iter().map(|(state, count)| format!(", {count} {state}")).collect();
    let problems = status
        .flows
        .iter()
        .filter_map(|flow| Some(format!("{}: {}", name(flow), flow.problem.as_ref()?)));
    let rejection =
        status.last_rejection.iter().map(|why| format!("{} rejected; last {why}", status.rejected));
    let lines = [format!("{} flows{counts}", status.flows.len())]
        .into_iter()
        .chain(problems.take(4))
        .chain(rejection);
    lines.map(|line| inert(line) + "\n").collect()
}

fn legs(status: &Status) -> String {
    let legs = status.peers.iter().flat_map(|peer| peer.legs.iter().map(|leg| (peer.id, leg)));
    let rows = legs.clone().map(|(peer, leg)| {
        let bytes = ByteSize(leg.bytes_sent + leg.bytes_received).display().si().to_string();
        let [connects, dropped] = [leg.connects, leg.dropped].map(|count| count.to_string());
        let state = if leg.carrying {
            "up"
        } else if leg.up {
            "standby"
        } else {
            "down"
        };
        let [round_trip, skew] =
            [leg.round_trip_us, leg.skew_us].map(|time| or_dash(time.map(millis)));
        let lost = or_dash(leg.packets.map(|packets| packets.lost + packets.lost_at_peer));
        [
            peer.to_string(),
            state.into(),
            round_trip,
            skew,
            bytes,
            lost,
            connects,
            dropped,
            leg.address.clone(),
        ]
    });
    let faults = legs
        .filter(|(_, leg)| !leg.up)
        .map(|(_, leg)| inert(format_args!("{} {}", leg.address, leg_state(leg))) + "\n");
    table(["PEER", "STATE", "RTT", "SKEW", "TRAFFIC", "LOST", "CONNECTS", "DROPPED", "LEG"], rows)
        + &faults.collect::<String>()
}
