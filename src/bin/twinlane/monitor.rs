//! What `send` and `receive` show: a live table, a log of changes, or JSON.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use twinlane::replicate::{FlowState, FlowStatus, LegAddress, LegStatus, PeerId, Status};
use twinlane::ring::Uuid;

use crate::process::{self, Lifetime};

/// How often changes are looked for, and how many of those looks a table or a report spans.
const LOOK: Duration = Duration::from_millis(200);
const LOOKS_PER_REPORT: u32 = 5;

/// Text from a peer or a file, with nothing that a terminal would act on.
pub fn inert(text: impl Display) -> String {
    let escape = |c: char| {
        if matches!(c, '"' | '\'' | '\\') { c.to_string() } else { c.escape_debug().to_string() }
    };
    text.to_string().chars().map(escape).collect()
}

/// Writes a line to standard error. Mirroring goes on if nobody reads that any more.
pub fn log(line: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", inert(line)).as_bytes());
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(inert)));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn millis(micros: u64) -> String {
    format!("{:.2} ms", micros as f64 / 1000.0)
}

/// One line of `--json`.
#[derive(Serialize, Deserialize)]
pub struct Report {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listening: Vec<LegAddress>,
    #[serde(flatten)]
    pub status: Status,
}

/// An end that makes progress and has a status.
pub trait Monitored {
    fn progress(&mut self, timeout: Duration) -> Result<()>;
    fn status(&self) -> Status;
}

#[derive(clap::Args)]
pub struct Monitor {
    /// Print the status as a line of JSON each second, and at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lifetime: Lifetime,
}

impl Monitor {
    /// Runs `end` for the command's lifetime. One that was timed fails if a flow has failed by
    /// then, and otherwise gives its last status.
    pub fn run(
        &self,
        end: &mut impl Monitored,
        listening: Vec<LegAddress>,
    ) -> Result<Option<Status>> {
        let live = io::stderr().is_terminal() && !self.json;
        let (mut changes, mut rates) = (Changes::default(), Rates::default());
        let (mut look_at, mut looks) = (Instant::now(), 0);
        loop {
            let over = self.lifetime.is_over();
            if over || Instant::now() >= look_at {
                let (status, due) = (end.status(), over || looks % LOOKS_PER_REPORT == 0);
                (look_at, looks) = (Instant::now() + LOOK, looks + 1);
                if !live {
                    changes.log(&status);
                } else if due {
                    let _ =
                        write!(io::stderr(), "\x1b[H\x1b[2J{}", rates.draw(&listening, &status));
                }
                if self.json && due {
                    print_json(&Report { listening: listening.clone(), status: status.clone() })?;
                }
                if over {
                    return conclude(status);
                }
            }
            end.progress(Lifetime::PATIENCE)?;
        }
    }
}

fn conclude(status: Status) -> Result<Option<Status>> {
    if process::interrupted() {
        return Ok(None);
    }
    match status.flows.iter().find(|flow| flow.state == FlowState::Failed) {
        Some(flow) => bail!("flow {}: {}", flow.id, or_dash(flow.problem.as_ref())),
        None => Ok(Some(status)),
    }
}

fn leg_state(leg: &LegStatus) -> String {
    match &leg.fault {
        _ if leg.up => "up".into(),
        Some(fault) => format!("down: {fault}"),
        None => "down".into(),
    }
}

fn flow_state(flow: &FlowStatus) -> String {
    flow.problem
        .as_ref()
        .map_or(flow.state.to_string(), |problem| format!("{}: {problem}", flow.state))
}

/// What was last logged of each thing.
#[derive(Default)]
struct Changes(BTreeMap<String, String>);

impl Changes {
    fn log(&mut self, status: &Status) {
        let legs = status.peers.iter().flat_map(|peer| {
            let line = |(number, leg): (usize, &LegStatus)| {
                (
                    format!("peer {} leg {}", peer.id, number + 1),
                    format!("{} {}", leg.address, leg_state(leg)),
                )
            };
            peer.legs.iter().enumerate().map(line)
        });
        let flows = status.flows.iter().map(|flow| {
            let peer = flow
                .peer
                .filter(|_| status.peers.len() > 1)
                .map_or(String::new(), |peer| format!(" peer {peer}"));
            let label =
                if flow.label.is_empty() { String::new() } else { format!(" ({})", flow.label) };
            let lost = if flow.tally.lost > 0 {
                format!(", {} lost", flow.tally.lost)
            } else {
                String::new()
            };
            (format!("flow {}{label}{peer}", flow.id), flow_state(flow) + &lost)
        });
        let rejections = status
            .last_rejection
            .iter()
            .map(|why| ("rejected".into(), format!("{why} ({} so far)", status.rejected)));
        let now: BTreeMap<_, _> = legs.chain(flows).chain(rejections).collect();
        self.0
            .keys()
            .filter(|name| !now.contains_key(*name))
            .for_each(|name| log(format_args!("{name}: gone")));
        let changed = now.iter().filter(|(name, state)| self.0.get(*name) != Some(state));
        changed.for_each(|(name, state)| log(format_args!("{name}: {}", state.trim())));
        self.0 = now;
    }
}

/// The bytes of each flow at the last table, and when that was.
#[derive(Default)]
struct Rates(BTreeMap<(Uuid, Option<PeerId>), (u64, Instant)>);

impl Rates {
    fn draw(&mut self, listening: &[LegAddress], status: &Status) -> String {
        let now = status
            .flows
            .iter()
            .map(|flow| ((flow.id, flow.peer), (flow.bytes, Instant::now())))
            .collect();
        let before = std::mem::replace(&mut self.0, now);
        let flows = status.flows.iter().map(|flow| {
            let rate = before.get(&(flow.id, flow.peer)).map(|(bytes, at)| {
                format!(
                    "{:.1} Mbit/s",
                    flow.bytes.saturating_sub(*bytes) as f64 * 8e-6 / at.elapsed().as_secs_f64()
                )
            });
            let [delivered, invalid, lost] =
                [flow.tally.delivered, flow.tally.invalid, flow.tally.lost].map(|n| n.to_string());
            let (id, label) =
                (flow.id.to_string()[..8].into(), flow.label.chars().take(24).collect());
            let latency = millis(flow.latency_us.into());
            [
                id,
                label,
                or_dash(flow.peer),
                or_dash(rate),
                latency,
                delivered,
                invalid,
                lost,
                flow_state(flow),
            ]
        });
        let legs =
            status.peers.iter().flat_map(|peer| peer.legs.iter().map(|leg| (peer.id, leg))).map(
                |(peer, leg)| {
                    let [sent, received] = [leg.bytes_sent, leg.bytes_received]
                        .map(|bytes| ByteSize(bytes).display().si().to_string());
                    let [connects, dropped] =
                        [leg.connects, leg.dropped].map(|count| count.to_string());
                    let round_trip = or_dash(leg.round_trip_us.map(millis));
                    [
                        peer.to_string(),
                        leg.address.clone(),
                        round_trip,
                        sent,
                        received,
                        connects,
                        dropped,
                        leg_state(leg),
                    ]
                },
            );
        let mut screen: String =
            listening.iter().map(|leg| format!("listening on {}\n", inert(leg))).collect();
        screen += &table(
            ["FLOW", "LABEL", "PEER", "RATE", "LATENCY", "DELIVERED", "INVALID", "LOST", "STATE"],
            flows,
        );
        screen += "\n";
        screen += &table(
            ["PEER", "LEG", "ROUND TRIP", "SENT", "RECEIVED", "CONNECTS", "DROPPED", "STATE"],
            legs,
        );
        screen.extend(
            status
                .last_rejection
                .iter()
                .map(|why| format!("\n{} rejected; last {}\n", status.rejected, inert(why))),
        );
        screen
    }
}
