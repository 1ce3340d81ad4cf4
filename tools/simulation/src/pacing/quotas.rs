//! The rows of the grid of quotas.

use std::fmt;
use std::time::Duration;

use tower_safe_retry::Pacing;

use super::batch::{Batch, CALLS, Figures};
use super::server::Quota::{self, AtATime, Bucket, Changing, Noise, Window};
use super::server::Says::{self, *};

const QUIET: &[Says] = &[Nothing, RetryAfter];
const OF_WINDOWS: &[Says] = &[
    GitHub, Draft6, GitLab, Draft7, Draft8, Discord, OpenAi, Anthropic, Docker,
];
const OF_BUCKETS: &[Says] = &[
    GitHub, Draft6, Draft7, Draft8, Discord, OpenAi, Anthropic, Docker, Shopify,
];
const OF_TOKENS: &[Says] = &[OpenAiTokens, AnthropicTokens];

/// Some servers, and the targets for each of them.
pub struct Row {
    pub name: &'static str,
    quotas: &'static [Quota],
    says: &'static [Says],
    clients: &'static [usize],
    /// In percent.
    most_refused: f64,
    least_speed: f64,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Learnt,
    /// The client is told the quota.
    Told,
    /// The speed is measured against that without pacing, with 200 workers.
    Unlimited,
}

/// The worst figures of a row's cells.
#[derive(Clone, Copy)]
pub struct Worst {
    success: f64,
    refused: f64,
    speed: f64,
}

const fn row(
    name: &'static str,
    (quotas, says, clients): (&'static [Quota], &'static [Says], &'static [usize]),
    most_refused: f64,
    least_speed: f64,
) -> Row {
    Row {
        name,
        quotas,
        says,
        clients,
        most_refused,
        least_speed,
        kind: Kind::Learnt,
    }
}

const BUCKETS: &[Quota] = &[Bucket(50.0, 50.0), Bucket(50.0, 3_000.0)];
const WINDOWS: &[Quota] = &[Window(500.0, 10.0), Window(500.0, 60.0)];

#[rustfmt::skip]
pub const ROWS: [Row; 17] = [
    row("a bucket of 50 a second that holds 50 or 3,000", (BUCKETS, QUIET, &[1, 4]), 5.0, 90.0),
    row("one that holds 5", (&[Bucket(50.0, 5.0)], QUIET, &[1, 4]), 5.0, 85.0),
    row("a bucket of 5 a second", (&[Bucket(5.0, 10.0)], QUIET, &[1]), 10.0, 90.0),
    row("500 in a window of 10 s", (&[Window(500.0, 10.0)], QUIET, &[1]), 8.0, 88.0),
    row("500 in a window of 60 s", (&[Window(500.0, 60.0)], QUIET, &[1]), 10.0, 88.0),
    row("a bucket that says what remains", (BUCKETS, OF_BUCKETS, &[1]), 0.5, 95.0),
    row("the same with 4 clients", (BUCKETS, OF_BUCKETS, &[4]), 5.0, 90.0),
    row("a window that says what remains", (WINDOWS, OF_WINDOWS, &[1]), 0.5, 95.0),
    row("the same with 4 clients", (WINDOWS, OF_WINDOWS, &[4]), 5.0, 90.0),
    row("tokens, and calls of uneven cost", (&[Bucket(50.0, 50.0), Bucket(50.0, 3_000.0), Window(500.0, 10.0)], OF_TOKENS, &[1]), 2.0, 90.0),
    row("a quota that rises tenfold or falls to a fifth", (&[Changing(20.0, 200.0), Changing(100.0, 20.0)], QUIET, &[1]), 8.0, 80.0),
    row("10 calls at a time", (&[AtATime(10)], QUIET, &[1]), 5.0, 65.0),
    row("1% refused at any rate", (&[Noise(0.01)], &[Nothing], &[1]), 100.0, 85.0),
    row("20% refused at any rate", (&[Noise(0.2)], &[Nothing], &[1]), 100.0, 50.0),
    Row { kind: Kind::Unlimited, ..row("no limit", (&[Noise(0.0)], &[Nothing], &[1]), 0.0, 99.0) },
    Row { kind: Kind::Unlimited, ..row("a stated quota larger than the batch", (&[Window(15_000.0, 3_600.0)], OF_WINDOWS, &[1]), 0.0, 99.0) },
    Row { kind: Kind::Told, ..row("a limit given with `at_most`", (&[Bucket(50.0, 50.0), Window(500.0, 10.0)], &[Nothing], &[1]), 0.0, 98.0) },
];

impl Row {
    /// Each server with 200 workers and with all calls at once, near and 10 ms away.
    pub fn cells(&self, seed: u64) -> Vec<Batch> {
        let mut cells = Vec::new();
        for (&quota, &says) in self
            .quotas
            .iter()
            .flat_map(|it| std::iter::repeat(it).zip(self.says))
        {
            for &clients in self.clients {
                for (workers, delay) in [(200, 0), (200, 10), (CALLS, 0), (CALLS, 10)] {
                    cells.push(Batch {
                        quota,
                        says,
                        clients,
                        workers,
                        delay,
                        seed,
                    });
                }
            }
        }
        cells
    }

    pub fn paced(&self, cell: Batch) -> Figures {
        let pacing = || match (self.kind, cell.quota) {
            (Kind::Told, Bucket(rate, _)) => {
                Pacing::new().at_most(rate as u32, Duration::from_secs(1))
            }
            (Kind::Told, Window(calls, span)) => {
                Pacing::new().at_most(calls as u32, Duration::from_secs_f64(span))
            }
            _ => Pacing::new(),
        };
        let mut figures = cell.run(|| Some(pacing()));
        if self.kind == Kind::Unlimited && cell.workers < CALLS {
            figures.speed = 100.0 * cell.run(|| None).seconds / figures.seconds;
        }
        figures
    }

    pub fn holds(&self, worst: Worst) -> bool {
        worst.success == 100.0
            && worst.refused <= self.most_refused
            && worst.speed >= self.least_speed
    }

    pub fn target(&self) -> String {
        format!("{}%, {}%", self.most_refused, self.least_speed)
    }
}

impl Worst {
    pub fn of(cells: impl IntoIterator<Item = Figures>) -> Self {
        let best = Self {
            success: 100.0,
            refused: 0.0,
            speed: f64::INFINITY,
        };
        cells.into_iter().fold(best, |worst, cell| Self {
            success: worst.success.min(cell.success),
            refused: worst.refused.max(cell.refused),
            speed: worst.speed.min(cell.speed),
        })
    }
}

impl fmt::Display for Worst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            success,
            refused,
            speed,
        } = self;
        write!(f, "{success:.1}% succeed, {refused:.1}% refused")?;
        // Giving up is quick.
        match *success == 100.0 {
            true => write!(f, ", {speed:.1}% of the speed"),
            false => Ok(()),
        }
    }
}
