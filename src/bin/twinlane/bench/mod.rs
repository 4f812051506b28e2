//! `twinlane bench`: each case through the library, in turn with a plain copying TCP loop.

mod baseline;
mod datagrams;
mod measure;
mod mirrored;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use twinlane::ring::{Domain, FlowDefinition, FlowInfo, FlowKind, WriterOptions};

use self::measure::{Run, Spread};
use crate::output::{log, print_json, table};
use crate::process::{self, seconds};

#[derive(clap::Args)]
pub struct Bench {
    /// A preset to time; may be repeated
    #[arg(long, value_name = "PRESET", default_values = ["1080p50", "2160p50", "audio64", "data"])]
    flow: Vec<String>,
    /// The legs to time it over; may be repeated
    #[arg(long, value_enum, default_values = ["tcp", "two-tcp", "udp", "local"])]
    legs: Vec<Legs>,
    /// How often each is timed
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each round lasts
    #[arg(long, value_name = "N", value_parser = seconds, default_value = "0.4")]
    seconds: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Legs {
    Tcp,
    TwoTcp,
    Udp,
    TwoUdp,
    Local,
    FabricTcp,
    TwoFabricTcp,
    FabricShm,
}

/// What both sides move: the same transfers, through rings of the same size.
struct Work {
    definition: FlowDefinition,
    info: FlowInfo,
    history: Duration,
    /// Grains or samples in a transfer.
    batch: u64,
    /// Transfers that may be on their way at once.
    depth: u64,
}

impl Work {
    fn new(preset: &str, domain: &Domain) -> Result<Self> {
        let definition = FlowDefinition::preset(preset)?;
        let (batch, depth, history) = match definition.kind() {
            FlowKind::Video => (1, 4, Domain::DEFAULT_HISTORY),
            FlowKind::Audio => (48, 128, Domain::DEFAULT_HISTORY),
            // Flat out, ten slots would last only microseconds.
            FlowKind::Data => (1, 128, definition.rate().duration_of(257)),
        };
        let info =
            domain.clone().with_history(history).plan(&definition, &WriterOptions::default())?;
        let depth = depth.min(u64::from(info.capacity()) / batch - 1);
        Ok(Self { definition, info, history, batch, depth })
    }

    fn transfer_size(&self) -> usize {
        self.info.unit_size() * self.batch as usize
    }
}

/// Medians over the rounds.
#[derive(serde::Serialize)]
struct Row {
    flow: String,
    case: String,
    gbit_per_second: Spread,
    transfers_per_second: Spread,
    /// Of both ends together.
    cpu_seconds_per_gb: Spread,
    /// The copying loop's CPU per byte over this case's, round by round.
    less_cpu: Spread,
    /// Of one transfer at a time.
    median_latency_us: Spread,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let mut rows = Vec::new();
        for preset in &self.flow {
            log(format_args!("timing {preset}"));
            rows.extend(self.time(preset)?);
        }
        if self.json {
            return print_json(&rows);
        }
        let rows = rows.into_iter().map(|row| {
            let (rate, latency) = (row.transfers_per_second.median, row.median_latency_us.median);
            let [gbit, cpu, less] =
                [(row.gbit_per_second, 1), (row.cpu_seconds_per_gb, 3), (row.less_cpu, 2)]
                    .map(|(spread, digits)| format!("{spread:.digits$}"));
            [row.flow, row.case, gbit, format!("{rate:.0}"), cpu, less, format!("{latency:.0} us")]
        });
        let header =
            ["FLOW", "CASE", "GBIT/S", "TRANSFERS/S", "CPU-S/GB", "TIMES LESS CPU", "LATENCY"];
        write!(io::stdout(), "{}", table(header, rows))?;
        log(
            "Medians, with the range over the rounds. CPU is that of both ends. twinlane's tcp legs use reno, and udp has an MTU of 1500.",
        );
        Ok(())
    }

    fn time(&self, preset: &str) -> Result<Vec<Row>> {
        let work = Work::new(preset, &Domain::open(std::env::temp_dir())?)?;
        let directory = process::scratch_directory(
            2 * work.info.ring_size() * self.legs.len() as u64 + (16 << 20),
        )?;
        let mut baseline = baseline::Loop::new(&work)?;
        let cases = self.legs.iter().enumerate();
        let cases = cases.map(|(number, legs)| {
            mirrored::Pair::new(&work, *legs, &directory.path().join(number.to_string()))
        });
        let mut cases: Vec<_> = cases.collect::<Result<_>>()?;

        let mut names = vec![baseline.name()?];
        names.extend(self.legs.iter().map(Legs::to_string));
        let udp = self.legs.iter().any(|legs| matches!(legs, Legs::Udp | Legs::TwoUdp));
        let mut datagrams = udp.then(|| datagrams::Loop::new(&work)).transpose()?;
        names.extend(udp.then(|| "datagram loop".into()));
        let mut runs: Vec<Vec<(Run, Run)>> = vec![Vec::new(); names.len()];
        // The first round only warms up.
        for round in 0..=self.rounds {
            for (place, runs) in runs.iter_mut().enumerate() {
                ensure!(!process::interrupted(), "interrupted");
                let mut run = |depth, time| match (place.checked_sub(1), &mut datagrams) {
                    (None, _) => baseline.run(depth, time),
                    (Some(case), Some(datagrams)) if case == cases.len() => {
                        datagrams.run(depth, time)
                    }
                    (Some(case), _) => cases[case].run(depth, time),
                };
                let pair = (run(work.depth, self.seconds)?, run(1, self.seconds / 4)?);
                runs.extend((round > 0).then_some(pair));
            }
        }
        let size = work.transfer_size() as f64;
        let cpu = |run: &Run| run.cpu.as_secs_f64() / (run.transfers as f64 * size / 1e9);
        let rate = |run: &Run| run.transfers as f64 / run.wall.as_secs_f64();
        let row = |(case, own): (String, &Vec<(Run, Run)>)| Row {
            flow: preset.into(),
            case,
            gbit_per_second: own.iter().map(|(run, _)| rate(run) * size * 8e-9).collect(),
            transfers_per_second: own.iter().map(|(run, _)| rate(run)).collect(),
            cpu_seconds_per_gb: own.iter().map(|(run, _)| cpu(run)).collect(),
            less_cpu: own
                .iter()
                .zip(&runs[0])
                .map(|((run, _), (baseline, _))| cpu(baseline) / cpu(run))
                .collect(),
            median_latency_us: own.iter().map(|(_, lone)| lone.median_latency_us).collect(),
        };
        Ok(names.into_iter().zip(&runs).map(row).collect())
    }
}
