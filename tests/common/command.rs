//! Running the `twinlane` command.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::eventually;

pub const TWINLANE: &str = env!("CARGO_BIN_EXE_twinlane");

/// A process that is killed when this is dropped.
pub struct Process {
    child: Child,
    output: Arc<Mutex<Vec<u8>>>,
    errors: Arc<Mutex<Vec<u8>>>,
    readers: Vec<JoinHandle<()>>,
}

/// How a process ended.
#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub output: Vec<u8>,
    pub errors: String,
}

/// Starts `twinlane` with arguments that are separated by spaces.
pub fn twinlane(arguments: &str) -> Process {
    Process::start(Command::new(TWINLANE).args(arguments.split(' ')))
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let (output, errors) = (Arc::default(), Arc::default());
        let readers = vec![
            collect(child.stdout.take().unwrap(), &output),
            collect(child.stderr.take().unwrap(), &errors),
        ];
        Self { child, output, errors, readers }
    }

    pub fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub fn first_line(&self) -> String {
        eventually(|| self.lines().first().cloned())
    }

    /// The legs of `receive --json`, as `send --to` takes them.
    pub fn legs(&self) -> String {
        let report: Value = serde_json::from_str(&self.first_line()).unwrap();
        report["listening"]
            .as_array()
            .unwrap()
            .iter()
            .map(|leg| leg.as_str().unwrap())
            .collect::<Vec<_>>()
            .join(",")
    }

    /// Waits for a status of `--json`, from now on, that `wanted` accepts.
    #[track_caller]
    pub fn status(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        let seen = self.lines().len();
        eventually(|| {
            self.lines()[seen..]
                .iter()
                .map(|line| serde_json::from_str(line).unwrap())
                .find(&wanted)
        })
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(|| {
            String::from_utf8_lossy(&self.errors.lock().unwrap()).contains(text).then_some(())
        });
    }

    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        eventually(|| self.lines().iter().any(|line| line.contains(text)).then_some(()));
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop(self) -> Ended {
        self.signal(Signal::TERM);
        self.wait()
    }

    pub fn wait(mut self) -> Ended {
        let code = self.child.wait().unwrap().code();
        self.readers.drain(..).for_each(|reader| reader.join().unwrap());
        let errors = String::from_utf8_lossy(&self.errors.lock().unwrap()).into();
        Ended { code, output: self.output.lock().unwrap().clone(), errors }
    }

    fn lines(&self) -> Vec<String> {
        self.output.lock().unwrap().lines().map(Result::unwrap).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if thread::panicking() {
            eprintln!(
                "--- process {}, {:?}:\n{}",
                self.child.id(),
                self.child.try_wait(),
                String::from_utf8_lossy(&self.errors.lock().unwrap())
            );
        }
    }
}

impl Ended {
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.errors);
        self
    }

    #[track_caller]
    pub fn failure(&self, cause: &str) {
        assert!(
            self.code.is_some_and(|code| code != 0 && code != 101) && self.errors.contains(cause),
            "{self:?}"
        );
    }

    /// The last line of the output.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.output.lines().last().unwrap().unwrap()).unwrap()
    }
}

/// Gathers whole lines as they come.
fn collect(stream: impl Read + Send + 'static, bytes: &Arc<Mutex<Vec<u8>>>) -> JoinHandle<()> {
    let (mut stream, bytes, mut line) = (BufReader::new(stream), bytes.clone(), Vec::new());
    thread::spawn(move || {
        while stream.read_until(b'\n', &mut line).unwrap() > 0 {
            bytes.lock().unwrap().append(&mut line);
        }
    })
}

/// Whether a status has `count` flows, all in `state`.
pub fn all_flows(status: &Value, count: usize, state: &str) -> bool {
    let flows = status["flows"].as_array().unwrap();
    flows.len() == count && flows.iter().all(|flow| flow["state"] == state)
}

/// Stops a receiver and the readers of its flows, which must each have verified more than `least`
/// with nothing lost, and gives its last status.
#[track_caller]
pub fn assert_whole(
    receiver: Process,
    readers: impl IntoIterator<Item = Process>,
    least: u64,
) -> Value {
    for findings in readers.into_iter().map(|reader| reader.stop().success().json()) {
        assert!(findings["good"].as_u64() > Some(least), "{findings}");
    }
    let last = receiver.stop().success().json();
    assert!(
        last["flows"]
            .as_array()
            .unwrap()
            .iter()
            .all(|flow| flow["lost"] == 0 && flow["invalid"] == 0),
        "{last}"
    );
    last
}
