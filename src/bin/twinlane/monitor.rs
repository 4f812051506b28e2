//! What `send` and `receive` show: a live table, a log of changes, or JSON.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use twinlane::replicate::{FlowState, FlowStatus, LegAddress, LegStatus, Status};

use crate::output::{log, or_dash, print_json};
use crate::process::{self, Lifetime};
use crate::screen::Screen;

/// How often changes are looked for, and how many of those looks a table or a report spans.
const LOOK: Duration = Duration::from_millis(200);
const LOOKS_PER_REPORT: u32 = 5;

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
        let (mut changes, mut screen) = (Changes::default(), Screen::default());
        let (mut look_at, mut looks) = (Instant::now(), 0);
        loop {
            let over = self.lifetime.is_over();
            if over || Instant::now() >= look_at {
                let (status, due) = (end.status(), over || looks % LOOKS_PER_REPORT == 0);
                (look_at, looks) = (Instant::now() + LOOK, looks + 1);
                if !live {
                    changes.log(&status);
                } else if due {
                    screen.draw(&listening, &status);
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

pub fn leg_state(leg: &LegStatus) -> String {
    match &leg.fault {
        None if leg.up => "up".into(),
        Some(fault) if leg.up => format!("up, but copying: {fault}"),
        Some(fault) => format!("down: {fault}"),
        None => "connecting".into(),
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
        let now: Vec<(String, String)> = legs.chain(flows).chain(rejections).collect();
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        for (name, state) in &now {
            if self.0.remove(name).as_ref() != Some(state) {
                log(format_args!("{time} {name}: {}", state.trim()));
            }
        }
        self.0.keys().for_each(|name| log(format_args!("{time} {name}: gone")));
        self.0 = now.into_iter().collect();
    }
}
