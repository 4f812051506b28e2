//! `twinlane flows` and `twinlane interfaces`

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use twinlane::media::fabric;
use twinlane::replicate::{Capabilities, InterfaceFilter, Provider, interfaces};
use twinlane::ring::{Domain, Essence, FlowError, FlowKind, Rate, Uuid};

use crate::output::{log, or_dash, print_json, table};

#[derive(clap::Args)]
pub struct Flows {
    /// The directory of the flows
    #[arg(long, value_name = "DIR")]
    domain: PathBuf,
    /// First delete the flows that no writer holds
    #[arg(long)]
    collect_garbage: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Flow {
    id: Uuid,
    label: String,
    kind: FlowKind,
    /// In words.
    format: String,
    rate: Rate,
    /// Of one grain, or of one sample of every channel.
    unit_bytes: usize,
    channels: Option<u32>,
    slices: Option<u16>,
    ring_length: u32,
    ring_bytes: u64,
    head: Option<u64>,
    active: bool,
}

impl Flows {
    pub fn run(self) -> Result<()> {
        let domain = Domain::open(&self.domain)?;
        if self.collect_garbage {
            domain.collect_garbage()?.iter().for_each(|id| log(format_args!("deleted {id}")));
        }
        let (mut flows, mut unreadable) = (Vec::new(), 0);
        for id in domain.flows()? {
            match describe(&domain, id) {
                Ok(flow) => flows.push(flow),
                Err(FlowError::NotFound(_)) => {}
                Err(error) => {
                    log(format_args!("flow {id}: {error}"));
                    unreadable += 1;
                }
            }
        }
        if self.json {
            print_json(&flows)?;
        } else {
            let rows = flows.into_iter().map(|flow| {
                let ring = format!("{} ({})", flow.ring_length, ByteSize(flow.ring_bytes));
                let writer = if flow.active { "yes" } else { "no" }.into();
                [
                    flow.id.to_string(),
                    flow.label,
                    flow.kind.to_string(),
                    flow.rate.to_string(),
                    flow.format,
                    ring,
                    or_dash(flow.head),
                    writer,
                ]
            });
            write!(
                io::stdout(),
                "{}",
                table(["ID", "LABEL", "KIND", "RATE", "FORMAT", "RING", "HEAD", "WRITER"], rows)
            )?;
        }
        ensure!(unreadable == 0, "{unreadable} of the flows cannot be read");
        Ok(())
    }
}

fn describe(domain: &Domain, id: Uuid) -> Result<Flow, FlowError> {
    let reader = domain.reader(id)?;
    let info = reader.info();
    let (channels, slices) = match info.essence {
        Essence::Samples(shape) => (Some(shape.channels), None),
        Essence::Grains(shape) => (None, Some(shape.slices)),
    };
    let fields: serde_json::Value =
        serde_json::from_str(reader.definition().text()).unwrap_or_default();
    let text = |field: &str| fields[field].as_str().unwrap_or_default().replace("video/", "");
    let format = match info.kind {
        FlowKind::Video => format!(
            "{} {}x{} {}",
            text("media_type"),
            fields["frame_width"],
            fields["frame_height"],
            text("interlace_mode")
        ),
        FlowKind::Audio => {
            format!("{} channels of {} bits", or_dash(channels), fields["bit_depth"])
        }
        FlowKind::Data => text("media_type"),
    };
    Ok(Flow {
        id,
        format: format.trim().into(),
        label: reader.definition().label().into(),
        kind: info.kind,
        rate: info.rate,
        unit_bytes: info.unit_size(),
        channels,
        slices,
        ring_length: info.length,
        ring_bytes: info.ring_size(),
        head: reader.head(),
        active: domain.is_active(id)?,
    })
}

const CAPABILITIES: [&str; 4] = ["blocking", "placement", "remote", "remote-write"];

#[derive(clap::Args)]
pub struct Interfaces {
    /// Only of this provider: tcp, udp, local, or fabric+ and efa, verbs, tcp or shm
    #[arg(long, value_parser = |name: &str| name.parse::<Provider>().or(Err("it must be tcp, udp, local, fabric+efa, fabric+verbs, fabric+tcp or fabric+shm")))]
    provider: Option<Provider>,
    /// Only of this name
    #[arg(long)]
    name: Option<String>,
    /// Only with this address
    #[arg(long)]
    address: Option<IpAddr>,
    /// Only with these capabilities
    #[arg(long, value_name = "NAME[,NAME]...", value_delimiter = ',', value_parser = CAPABILITIES)]
    can: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Interfaces {
    pub fn run(self) -> Result<()> {
        let Self { provider, name, address, can, json } = self;
        let [blocking, placement, remote, remote_write] =
            CAPABILITIES.map(|name| can.iter().any(|wanted| wanted == name));
        let capabilities = Capabilities { blocking, placement, remote, remote_write };
        let found = interfaces(&InterfaceFilter { provider, name, address, capabilities })?;
        if let (None, Err(error)) = (provider, fabric::Config::FLOWS.check()) {
            log(format_args!("there are no fabric legs: {error}"));
        }
        if json {
            return print_json(&found);
        }
        let rows = found.into_iter().map(|interface| {
            let can = interface.capabilities;
            let can = CAPABILITIES.into_iter().zip([
                can.blocking,
                can.placement,
                can.remote,
                can.remote_write,
            ]);
            [
                interface.provider.to_string(),
                interface.name,
                or_dash(interface.address),
                if interface.up { "up" } else { "down" }.into(),
                or_dash(interface.mtu),
                or_dash(interface.speed.map(|speed| format!("{speed} Mbit/s"))),
                if interface.max_message_size == usize::MAX {
                    "no limit".into()
                } else {
                    ByteSize(interface.max_message_size as u64).to_string()
                },
                can.filter(|(_, has)| *has).map(|(name, _)| name).collect::<Vec<_>>().join(", "),
            ]
        });
        Ok(write!(
            io::stdout(),
            "{}",
            table(
                [
                    "PROVIDER",
                    "NAME",
                    "ADDRESS",
                    "LINK",
                    "MTU",
                    "SPEED",
                    "MAX MESSAGE",
                    "CAPABILITIES"
                ],
                rows
            )
        )?)
    }
}
