//! `twinlane send`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantNames;
use twinlane::replicate::{Initiator, Mirror, Mode, Options, Status, TargetInfo};
use twinlane::ring::{Domain, FlowError, Uuid};

use crate::monitor::{Monitor, Monitored};
use crate::output::or_dash;

#[derive(clap::Args)]
pub struct Send {
    /// The directory of the flows; made if it is missing
    #[arg(long, value_name = "DIR")]
    domain: PathBuf,
    /// Send only this flow; may be repeated [default: all flows, as they come and go]
    #[arg(long, value_name = "ID", value_parser = |id: &str| Uuid::try_parse(id.trim()).or(Err("it must be a UUID, as `twinlane flows` lists them")))]
    flow: Vec<Uuid>,
    /// The legs to one receiver; repeat for each receiver
    #[arg(long, value_name = "LEG[,LEG]...", required = true)]
    to: Vec<TargetInfo>,
    /// How the legs to one receiver share the work: each carries everything, the first that works does, or they add up
    #[arg(long, default_value_t, value_parser = PossibleValuesParser::new(Mode::VARIANTS).try_map(|mode| mode.parse::<Mode>()))]
    mode: Mode,
    /// Allow legs off loopback, with no authentication or encryption
    #[arg(long)]
    trusted_network: bool,
    #[command(flatten)]
    monitor: Monitor,
}

impl Send {
    pub fn run(self) -> Result<()> {
        let mut initiator = Initiator::new(Options {
            trusted_network: self.trusted_network,
            mode: self.mode,
            ..Options::default()
        })?;
        self.to.iter().try_for_each(|target| initiator.add_target(target).map(drop))?;
        let domain = Domain::create(&self.domain)?;
        for flow in &self.flow {
            match domain.reader(*flow) {
                Ok(_) | Err(FlowError::NotFound(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let mirror = Mirror::new(domain, initiator)?;
        let mut mirror = if self.flow.is_empty() { mirror } else { mirror.only(self.flow) };
        let Some(status) = self.monitor.run(&mut mirror, Vec::new())? else { return Ok(()) };
        match status
            .peers
            .iter()
            .find(|peer| peer.legs.iter().all(|leg| leg.connects == 0))
            .map(|peer| &peer.legs[0])
        {
            Some(leg) => bail!(
                "no receiver ever answered at {}: {}",
                leg.address,
                or_dash(leg.fault.as_ref())
            ),
            None => Ok(()),
        }
    }
}

impl Monitored for Mirror {
    fn progress(&mut self, timeout: Duration) -> Result<()> {
        Ok(self.progress(timeout)?)
    }

    fn status(&self) -> Status {
        self.status()
    }
}
