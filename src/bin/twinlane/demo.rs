//! `twinlane demo`: this process writes, sends and checks; a child runs `twinlane receive`.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use twinlane::media::fault::{Control, Faulty};
use twinlane::replicate::{BoxedMedia, FlowStatus, Initiator, Mirror, Options, Status};
use twinlane::ring::{Domain, FlowDefinition, FlowKind, FlowWriter, Uuid};

use crate::monitor::Report;
use crate::output::{log, millis, print_json, table};
use crate::pattern::Pattern;
use crate::process::{self, Lifetime};
use crate::read::Follower;

const FLOWS: [&str; 3] = ["1080p50", "audio16", "data"];
const LENGTH: Duration = Duration::from_secs(6);
/// At each time in milliseconds, a leg is cut or restored.
const SCRIPT: [(u64, usize, bool); 4] =
    [(700, 0, true), (2000, 0, false), (3300, 1, true), (4600, 1, false)];

#[derive(clap::Args)]
pub struct Demo {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, serde::Serialize)]
struct Outcome {
    flow: String,
    unit: &'static str,
    sent: u64,
    verified: u64,
    lost: u64,
    torn: u64,
    median_latency_us: u64,
    worst_latency_us: u64,
    /// In user space, for each byte delivered.
    sender_copies: f64,
    receiver_copies: f64,
}

impl Demo {
    pub fn run(self) -> Result<()> {
        let directory = process::scratch_directory(128 << 20)?;
        let [here, there] =
            ["here", "there"].map(|name| Domain::create(directory.path().join(name)));
        let (here, there) = (here?, there?);
        let mut receiver = Receiver::start(there.path())?;

        let (options, cables) = (Options::default(), [Control::default(), Control::default()]);
        let mut legs = Vec::new();
        for (leg, cable) in receiver.report()?.listening.iter().zip(&cables) {
            log(format_args!("leg {}: {leg}", legs.len() + 1));
            legs.push((
                leg.to_string(),
                Box::new(Faulty::new(leg.connect(&options)?, cable.clone(), 0)) as BoxedMedia,
            ));
        }
        let mut initiator = Initiator::new(options)?;
        initiator.add_target_over(legs)?;
        let writers = FLOWS.iter().map(|name| Ok(here.writer(&FlowDefinition::preset(name)?)?));
        let mut writers: Vec<FlowWriter> = writers.collect::<Result<_>>()?;
        let mut mirror = Mirror::new(here, initiator)?;

        let started = Instant::now();
        while there.flows()?.len() < FLOWS.len() || !mirror.status().peers[0].protected {
            ensure!(
                started.elapsed() < Duration::from_secs(5),
                "the receiver did not take the flows: {:?}",
                mirror.status()
            );
            mirror.progress(Lifetime::PATIENCE)?;
        }
        log(format_args!("mirroring {} for {} s", FLOWS.join(", "), LENGTH.as_secs()));
        let mut outcomes = thread::scope(|scope| {
            let flows: Vec<_> =
                writers.iter_mut().map(|writer| scope.spawn(|| play(writer, &there))).collect();
            let (started, mut script) = (Instant::now(), SCRIPT.into_iter().peekable());
            while !flows.iter().all(|flow| flow.is_finished()) {
                if let Some((_, leg, cut)) =
                    script.next_if(|(at, ..)| started.elapsed() >= Duration::from_millis(*at))
                {
                    cables[leg].faults().cut = cut;
                    let event = if cut { "cut, silently" } else { "restored" };
                    log(format_args!(
                        "{:.1} s: leg {} is {event}",
                        started.elapsed().as_secs_f64(),
                        leg + 1
                    ));
                }
                mirror.progress(Lifetime::PATIENCE)?;
            }
            flows.into_iter().map(process::join).collect::<Result<Vec<_>>>()
        })?;
        ensure!(!process::interrupted(), "interrupted");

        let (sent, received) = (mirror.status(), receiver.stop()?);
        for (outcome, writer) in outcomes.iter_mut().zip(&writers) {
            [outcome.sender_copies, outcome.receiver_copies] =
                [&sent, &received].map(|end| copies(end, writer.info().id));
        }
        self.print(&outcomes)?;
        ensure!(
            outcomes.iter().all(|flow| flow.verified == flow.sent),
            "something was lost or torn"
        );
        ensure!(
            sent.peers[0].legs.iter().all(|leg| leg.connects >= 2),
            "a leg did not go down and come back"
        );
        log("nothing lost, nothing torn");
        Ok(())
    }

    fn print(&self, outcomes: &[Outcome]) -> Result<()> {
        if self.json {
            return print_json(&outcomes);
        }
        let rows = outcomes.iter().map(|flow| {
            let [verified, lost, torn] =
                [flow.verified, flow.lost, flow.torn].map(|count| count.to_string());
            let [median, worst] = [flow.median_latency_us, flow.worst_latency_us].map(millis);
            let copies = format!("{:.2} + {:.2}", flow.sender_copies, flow.receiver_copies);
            [
                flow.flow.clone(),
                format!("{} {}", flow.sent, flow.unit),
                verified,
                lost,
                torn,
                median,
                worst,
                copies,
            ]
        });
        let header = [
            "FLOW",
            "SENT",
            "VERIFIED",
            "LOST",
            "TORN",
            "MEDIAN LATENCY",
            "WORST",
            "COPIES (SENDER + RECEIVER)",
        ];
        Ok(write!(io::stdout(), "{}", table(header, rows))?)
    }
}

fn copies(status: &Status, flow: Uuid) -> f64 {
    let ratio = |flow: &FlowStatus| flow.bytes_copied as f64 / flow.bytes.max(1) as f64;
    status.flows.iter().find(|status| status.id == flow).map_or(f64::NAN, ratio)
}

/// Writes the test signal in real time, and checks it as it arrives in `there`.
fn play(writer: &mut FlowWriter, there: &Domain) -> Result<Outcome> {
    let (info, flow) = (*writer.info(), writer.definition().label().to_owned());
    let (batch, unit) = if info.kind == FlowKind::Audio {
        (info.commit_hint.into(), "samples")
    } else {
        (1, "grains")
    };
    let first = info.rate.current_index() + batch;
    let end = first + info.rate.count_in(LENGTH);
    let mut follower = Follower::new(there.reader(info.id)?, first, true);
    let (commits, committed) = mpsc::channel();
    let mut latencies = Vec::new();
    thread::scope(|scope| -> Result<()> {
        let writing = scope.spawn(move || -> Result<()> {
            let pattern = Pattern::new(&info);
            for start in
                (first..end).step_by(batch as usize).take_while(|_| !process::interrupted())
            {
                thread::sleep(info.rate.until(start));
                commits.send((start + batch, pattern.write(writer, start..start + batch)?))?;
            }
            Ok(())
        });
        for (until, at) in committed {
            while follower.next < until
                && follower.wait(Duration::from_secs(1).saturating_sub(at.elapsed()))?
            {
                latencies.push(at.elapsed().as_micros() as u64);
                follower.take(until);
            }
        }
        process::join(writing)
    })?;
    latencies.sort_unstable();
    let (sent, verified, torn) = (end - first, follower.findings.good, follower.findings.torn);
    let [median_latency_us, worst_latency_us] =
        [latencies.get(latencies.len() / 2), latencies.last()].map(|us| *us.unwrap_or(&0));
    let lost = sent - verified - torn;
    Ok(Outcome {
        flow,
        unit,
        sent,
        verified,
        lost,
        torn,
        median_latency_us,
        worst_latency_us,
        ..Outcome::default()
    })
}

/// The child process, which is killed if the demo fails.
struct Receiver {
    child: Child,
    reports: io::Lines<BufReader<ChildStdout>>,
}

impl Receiver {
    fn start(domain: &Path) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "receive",
            "--leg",
            "tcp://127.0.0.1:0,tcp://127.0.0.1:0",
            "--json",
            "--seconds",
            "30",
            "--domain",
        ]);
        let mut child =
            command.arg(domain).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let reports =
            BufReader::new(child.stdout.take().context("the receiver has no output")?).lines();
        Ok(Self { child, reports })
    }

    fn report(&mut self) -> Result<Report> {
        match self.reports.next() {
            Some(line) => Ok(serde_json::from_str(&line?)?),
            None => bail!(
                "the receiver failed: {}",
                self.child.stderr.take().map_or(Ok(String::new()), io::read_to_string)?
            ),
        }
    }

    /// Its last status.
    fn stop(mut self) -> Result<Status> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        let last = self.reports.by_ref().last().context("the receiver did not report")?;
        Ok(serde_json::from_str::<Report>(&last?)?.status)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
