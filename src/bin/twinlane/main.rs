//! The `twinlane` command: a thin user of the library.

mod bench;
mod cyphal;
mod demo;
mod list;
mod monitor;
mod mxl;
mod output;
mod pattern;
mod process;
mod read;
mod receive;
mod screen;
mod send;
mod write;

use std::process::ExitCode;

use clap::Parser;
use twinlane::replicate;

/// Moves MXL flows and Cyphal messages over several network interfaces at once, so that pulling a
/// cable loses nothing.
#[derive(Parser)]
#[command(
    version,
    after_help = "A leg is tcp://HOST:PORT, udp://HOST:PORT or fabric+PROVIDER://HOST:PORT, perhaps with ?via=ADDRESS, or local://PATH."
)]
enum Command {
    /// Mirror video, audio and data over two loopback legs, cut each in turn, and check every byte
    Demo(demo::Demo),
    /// Send a domain's flows to one or more receivers
    Send(send::Send),
    /// Receive flows into a domain
    Receive(receive::Receive),
    /// Write a flow, from raw essence on standard input or as a test signal
    Write(write::Write),
    /// Copy a flow's raw essence to standard output, or check its test signal
    Read(read::Read),
    /// List the flows of a domain
    Flows(list::Flows),
    /// List the interfaces that legs can use
    Interfaces(list::Interfaces),
    /// Send to or receive from MXL Fabrics, with the flags of mxl-fabrics-demo
    Mxl(mxl::Mxl),
    /// Publish Cyphal messages
    Pub(cyphal::Pub),
    /// Print the Cyphal messages of some subjects
    Sub(cyphal::Sub),
    /// Call a Cyphal service, and print the response
    Call(cyphal::Call),
    /// Time twinlane beside a plain copying TCP loop
    Bench(bench::Bench),
}

fn main() -> ExitCode {
    let command = Command::parse();
    let result = process::prepare().and_then(|()| match command {
        Command::Demo(demo) => demo.run(),
        Command::Send(send) => send.run(),
        Command::Receive(receive) => receive.run(),
        Command::Write(write) => write.run(),
        Command::Read(read) => read.run(),
        Command::Flows(flows) => flows.run(),
        Command::Interfaces(interfaces) => interfaces.run(),
        Command::Mxl(mxl) => mxl.run(),
        Command::Pub(publish) => publish.run(),
        Command::Sub(subscribe) => subscribe.run(),
        Command::Call(call) => call.run(),
        Command::Bench(bench) => bench.run(),
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    // Whoever read our output has had enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let untrusted = matches!(error.downcast_ref(), Some(replicate::Error::Untrusted(_)))
        || matches!(error.downcast_ref(), Some(twinlane::mxl::Error::Untrusted));
    let remedy = if untrusted {
        "; on an isolated media network, allow that with --trusted-network"
    } else {
        ""
    };
    output::log(format_args!("error: {error:#}{remedy}"));
    ExitCode::FAILURE
}
