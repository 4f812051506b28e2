//! `twinlane receive`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use twinlane::replicate::{LegAddress, Options, Status, Target};
use twinlane::ring::Domain;

use crate::monitor::{Monitor, Monitored};
use crate::output::log;

#[derive(clap::Args)]
pub struct Receive {
    /// The directory for the flows, normally under /dev/shm; made if it is missing
    #[arg(long, value_name = "DIR")]
    domain: PathBuf,
    /// Where to listen; repeat for each leg
    #[arg(long, value_name = "LEG", required = true, value_delimiter = ',')]
    leg: Vec<LegAddress>,
    /// Allow legs off loopback, with no authentication or encryption
    #[arg(long)]
    trusted_network: bool,
    /// The most flows that senders may create
    #[arg(long, value_name = "N", default_value_t = Options::default().max_flows)]
    max_flows: usize,
    /// The most memory that their rings may take up
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(Options::default().max_bytes))]
    max_bytes: ByteSize,
    #[command(flatten)]
    monitor: Monitor,
}

impl Receive {
    pub fn run(self) -> Result<()> {
        let Self { trusted_network, max_flows, max_bytes: ByteSize(max_bytes), .. } = self;
        let options = Options { trusted_network, max_flows, max_bytes, ..Options::default() };
        let mut target = Target::new(Domain::create(&self.domain)?, options)?;
        let legs = self.leg.iter().map(|leg| target.listen(leg)).collect::<Result<Vec<_>, _>>()?;
        legs.iter().for_each(|leg| log(format_args!("listening on {leg}")));
        match self.monitor.run(&mut target, legs)? {
            Some(Status { last_rejection: Some(why), flows, peers, .. })
                if flows.is_empty() && peers.is_empty() =>
            {
                bail!("no sender is connected, and a connection was rejected: {why}")
            }
            _ => Ok(()),
        }
    }
}

impl Monitored for Target {
    fn progress(&mut self, timeout: Duration) -> Result<()> {
        Ok(self.progress(timeout)?)
    }

    fn status(&self) -> Status {
        self.status()
    }
}
