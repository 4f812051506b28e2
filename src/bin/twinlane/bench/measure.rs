//! Timing, and summing up rounds.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

/// One timed stretch of one case.
#[derive(Clone, Copy)]
pub struct Run {
    /// Delivered and checked.
    pub transfers: u64,
    pub wall: Duration,
    pub cpu: Duration,
    /// From a commit at the source to that at the target; only of one transfer at a time.
    pub median_latency_us: f64,
}

impl Run {
    /// Times `work`, which gives its number of transfers.
    pub fn of(work: impl FnOnce() -> Result<u64>) -> Result<Self> {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        let (started, cpu) = (Instant::now(), cpu_time()?);
        let transfers = work()?;
        Ok(Self {
            transfers,
            wall: started.elapsed(),
            cpu: cpu_time()? - cpu,
            median_latency_us: f64::NAN,
        })
    }

    pub fn with_latency(self, commits: &[Instant], arrivals: &[Instant]) -> Self {
        let micros =
            |(commit, arrival): (&Instant, &Instant)| (*arrival - *commit).as_secs_f64() * 1e6;
        Self {
            median_latency_us: commits.iter().zip(arrivals).map(micros).collect::<Spread>().median,
            ..self
        }
    }
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl FromIterator<f64> for Spread {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let [median, least, most] = [values.get(values.len() / 2), values.first(), values.last()]
            .map(|value| *value.unwrap_or(&f64::NAN));
        Self { median, least, most }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(f, "{:.digits$} ({:.digits$}-{:.digits$})", self.median, self.least, self.most)
    }
}
