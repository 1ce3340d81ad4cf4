//! An ordinary world: its calls, its server and the client's features. Times are in seconds.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct World {
    pub seed: u64,
    pub calls: Calls,
    pub bad_few: Option<BadFew>,
    pub quota: Option<Quota>,
    /// The share of all requests that is refused at random.
    pub noise: Option<f64>,
    pub replicas: Option<Replicas>,
    pub outage: Option<Outage>,
    pub logins: Option<Logins>,
    pub lookups: Option<Lookups>,
    pub capacity: Option<Capacity>,
    /// It works on so many requests at once, and answers any further one with this status.
    #[serde(default)]
    pub places: Option<(u32, u16)>,
    #[serde(default)]
    pub fleet: Option<Fleet>,
    pub features: Features,
    /// What the twin lacks.
    pub off: Feature,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calls {
    pub count: u32,
    /// Calls a second. With none, they come as one batch.
    pub rate: Option<f64>,
    pub latency: f64,
    /// The share that goes to a slow route, and how long those take.
    #[serde(default)]
    pub slow: Option<(f64, f64)>,
    /// A call takes from this many times less to this many times more than is usual.
    #[serde(default)]
    pub spread: Option<f64>,
    /// So many come at once.
    #[serde(default)]
    pub burst: Option<u32>,
    /// The share that has a deadline, and its length.
    pub deadlines: Option<(f64, f64)>,
    /// Whether the layer is not told of those, and their callers drop them, as `tokio::time::timeout` does.
    #[serde(default)]
    pub are_dropped: bool,
    pub routes: u32,
    pub accounts: u32,
    /// The share that are POSTs without a key.
    pub writes: Option<f64>,
    /// What becomes of the answers, if they have a long body.
    pub answers: Option<Answers>,
    #[serde(default)]
    pub has_priorities: bool,
    /// Whether they say what they cost. A quota with costs is then one of tokens, and so is `at_most`.
    #[serde(default)]
    pub gives_costs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answers {
    Read,
    Kept,
    Dropped,
}

/// The calls that fail whatever the client does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BadFew {
    pub share: f64,
    pub by: Mark,
    pub fault: Fault,
    pub wait: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mark {
    /// They have a route of their own.
    Route,
    /// They come one after the other, as the objects of one folder do.
    Object,
    /// Nothing in their head tells them from the others.
    Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Status(u16),
    Silent,
    Refused,
    Slow,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    /// So many units in each window.
    pub size: u32,
    pub window: f64,
    #[serde(default)]
    pub is_bucket: bool,
    pub by: Owner,
    pub stated: Stated,
    /// Whether calls cost from 1 to 5 units.
    #[serde(default)]
    pub has_costs: bool,
    /// For so long, nothing is left of the first owner's quota.
    pub spent_for: Option<f64>,
}

/// Who has a quota of their own. Each tier always has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Owner {
    Tier,
    Account,
    Route,
    /// Each of a few objects, under one name for all of their buckets.
    Channel,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stated {
    Rightly,
    Stale,
    Zeros,
    OnlyTheWait,
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replicas {
    pub count: u32,
    #[serde(default)]
    pub has_fallback: bool,
    #[serde(default)]
    pub fallback_fault: Option<Fault>,
    /// When that fault begins and how long it lasts, unless it is there all the time.
    #[serde(default)]
    pub fallback_outage: Option<(f64, f64)>,
    /// The share that has this fault all the time.
    pub faulty: Option<(f64, Fault)>,
    pub name: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Name {
    /// Each answer has two fifths of the addresses.
    Rotates,
    NeverResolves,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    /// When it begins, as a share of the time in which the calls come.
    pub from: f64,
    pub length: f64,
    /// The share of the requests to the primary tier that it hits, unless it hits all.
    pub share: Option<f64>,
    /// Whether it hits only the first of several routes.
    #[serde(default)]
    pub is_of_route: bool,
    pub fault: Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logins {
    #[serde(default)]
    pub is_through_layer: bool,
    #[serde(default)]
    pub is_at_server: bool,
    pub latency: f64,
    pub lifetime: Option<f64>,
    /// How they fail after the first, which gives a token that lasts.
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookups {
    /// The share of the writes whose answer is lost.
    pub lost: f64,
    #[serde(default)]
    pub is_through_layer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub rate: f64,
    /// Whether it answers 503 rather than let its queue grow beyond a tenth of a second.
    #[serde(default)]
    pub sheds: bool,
}

/// Several processes make the calls. Each has a layer of its own, and its pacing shares a store with the others.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    pub members: u32,
    /// When the store is away, as for an [`Outage`], and for how long.
    pub outage: Option<(f64, f64)>,
    /// Whether it then hangs. Otherwise it refuses, and comes back empty.
    #[serde(default)]
    pub hangs: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Features {
    #[serde(default)]
    pub pacing: bool,
    /// The limits that the user states: attempts a second, and in flight.
    pub at_most: Option<u32>,
    pub max_in_flight: Option<usize>,
    #[serde(default)]
    pub breaker: bool,
    #[serde(default)]
    pub ejection: bool,
    pub wait_for_ready: Option<f64>,
    #[serde(default)]
    pub health_check: bool,
    #[serde(default)]
    pub hedging: bool,
    #[serde(default)]
    pub one_attempt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Feature {
    Pacing,
    Breaker,
    Ejection,
    WaitForReady,
    HealthCheck,
    Hedging,
    /// The twin has a fixed header.
    Bearer,
    /// The twin sends each attempt to a random endpoint.
    Balancing,
    Fallback,
    /// In the twin, each member paces alone.
    Fleet,
}

struct Dice(SmallRng);

impl Dice {
    fn chance(&mut self, share: f64) -> bool {
        self.0.random_bool(share)
    }

    fn maybe<T>(&mut self, share: f64, draw: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(share).then(|| draw(self))
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.0.random_range(0..all.len())]
    }

    /// Each order of magnitude is as likely as any other. It has few digits, so that it prints well.
    fn between(&mut self, least: f64, most: f64) -> f64 {
        let value = least * (most / least).powf(self.0.random());
        format!("{value:.1e}").parse().unwrap()
    }
}

impl World {
    pub fn draw(seed: u64) -> Self {
        use Fault::{Refused, Silent, Slow, Status};
        let dice = &mut Dice(SmallRng::seed_from_u64(seed));
        let longest = dice.pick(&[0.1, 0.1, 1.0, 120.0]);
        let latency = dice.between(0.01, longest);
        let mut calls = Calls {
            count: dice.between(100.0, 1_500.0) as u32,
            rate: dice.maybe(0.7, |it| it.between(1.0 / 60.0, 3_000.0)),
            latency,
            slow: None,
            spread: None,
            burst: None,
            deadlines: dice.maybe(0.4, |it| {
                let length = latency * 1.5 + it.between(0.5, 60.0);
                (it.pick(&[0.1, 0.5, 1.0]), length)
            }),
            are_dropped: false,
            routes: dice.pick(&[1, 1, 2, 5]),
            accounts: dice.pick(&[1, 1, 2]),
            writes: dice.maybe(0.3, |it| it.pick(&[0.2, 1.0])),
            answers: dice.maybe(0.05, |it| {
                it.pick(&[Answers::Read, Answers::Kept, Answers::Dropped])
            }),
            has_priorities: false,
            gives_costs: false,
        };
        let capacity = dice.maybe(0.04, |it| Capacity {
            rate: it.between(20.0, 2_000.0),
            sheds: it.chance(0.5),
        });
        if let Some(Capacity { rate, .. }) = capacity {
            let offered = rate * dice.between(0.5, 10.0);
            calls.latency = dice.between(0.01, 0.1);
            calls.deadlines = Some((1.0, 1.0));
            (calls.rate, calls.count) = (Some(offered), (offered * 10.0).min(12_000.0) as u32);
        }
        let replicas = dice.maybe(0.4, |it| {
            let name = it.maybe(0.2, |it| it.pick(&[Name::Rotates, Name::NeverResolves]));
            let faults = [
                Refused,
                Silent,
                Slow,
                Status(404),
                Status(429),
                Status(500),
                Status(503),
            ];
            let most = if it.chance(0.04) { 4_096 } else { 100 };
            Replicas {
                count: it.pick(&[1, 2, 2, 3, 3, 8, 20, most]),
                has_fallback: it.chance(0.3) || name == Some(Name::NeverResolves),
                fallback_fault: None,
                fallback_outage: None,
                faulty: it.maybe(0.4, |it| (it.between(0.1, 0.6), it.pick(&faults))),
                name,
            }
        });
        let logins = dice.maybe(0.25, |it| {
            let fault = it.maybe(0.25, |it| it.pick(&[Silent, Status(503), Refused]));
            Logins {
                is_through_layer: it.chance(0.5),
                is_at_server: it.chance(0.5),
                latency: it.between(0.01, 3.0),
                lifetime: it
                    .maybe(0.5, |it| it.between(30.0, 600.0))
                    .filter(|_| fault.is_none()),
                fault,
            }
        });
        let features = Features {
            pacing: dice.chance(0.55),
            at_most: dice.maybe(0.12, |it| it.between(5.0, 500.0) as u32),
            max_in_flight: dice.maybe(0.15, |it| it.between(4.0, 100.0) as usize),
            breaker: dice.chance(0.35),
            ejection: replicas.is_some() && dice.chance(0.9),
            wait_for_ready: dice.maybe(0.35, |it| it.between(1.0, 120.0)),
            health_check: dice.chance(0.15),
            hedging: dice.chance(0.1),
            one_attempt: dice.chance(0.06),
        };
        let mut world = Self {
            seed,
            calls,
            bad_few: dice.maybe(0.35, |it| BadFew {
                share: it.between(0.001, 0.5).max(it.between(0.001, 0.5)),
                by: it.pick(&[Mark::Route, Mark::Object, Mark::Size]),
                fault: it.pick(&[
                    Status(429),
                    Status(429),
                    Status(503),
                    Status(503),
                    Silent,
                    Status(401),
                ]),
                wait: it.maybe(0.3, |it| it.pick(&[1, 60, 3_000])),
            }),
            quota: dice.maybe(0.3, |it| {
                let window = it.pick(&[1.0, 1.0, 10.0, 60.0]);
                Quota {
                    size: (it.between(2.0, 500.0) * f64::sqrt(window)) as u32 + 5,
                    window,
                    is_bucket: it.chance(0.4),
                    by: it.pick(&[
                        Owner::Tier,
                        Owner::Tier,
                        Owner::Account,
                        Owner::Route,
                        Owner::Channel,
                    ]),
                    stated: it.pick(&[
                        Stated::Rightly,
                        Stated::Stale,
                        Stated::Zeros,
                        Stated::OnlyTheWait,
                        Stated::Not,
                    ]),
                    has_costs: it.chance(0.15),
                    spent_for: it.maybe(0.25, |it| it.between(5.0, 3_000.0)),
                }
            }),
            noise: dice.maybe(0.12, |it| it.between(0.02, 0.5)),
            replicas,
            outage: dice.maybe(0.35, |it| Outage {
                from: it.pick(&[0.0, 0.2, 0.5, 0.9]),
                length: it.between(0.1, 600.0),
                share: it.maybe(0.3, |it| it.pick(&[0.1, 0.25, 0.5])),
                is_of_route: false,
                fault: it.pick(&[Refused, Refused, Silent, Status(503)]),
            }),
            logins,
            lookups: dice
                .maybe(0.4, |it| Lookups {
                    lost: it.between(0.02, 0.3),
                    is_through_layer: it.chance(0.7),
                })
                .filter(|_| calls.writes.is_some()),
            capacity,
            places: None,
            fleet: None,
            features,
            off: Feature::Pacing,
        };
        world.features.pacing |= world.features_on().is_empty();
        world.off = dice.pick(&world.features_on());
        (world.calls.has_priorities, world.calls.gives_costs) =
            (dice.chance(0.3), dice.chance(0.5));
        world.fleet = dice.maybe(if world.features.pacing { 0.15 } else { 0.0 }, |it| Fleet {
            members: it.pick(&[1, 2, 4]),
            outage: it.maybe(0.5, |it| {
                (it.pick(&[0.0, 0.2, 0.5]), it.between(0.1, 600.0))
            }),
            hangs: it.chance(0.5),
        });
        if world.fleet.is_some() && dice.chance(0.5) {
            world.off = Feature::Fleet;
        }
        let share = if latency <= 1.0 { 0.2 } else { 0.0 };
        world.calls.slow = dice.maybe(share, |it| (it.between(0.01, 0.5), it.between(2.0, 120.0)));
        world.calls.spread = dice.maybe(0.25, |it| it.between(2.0, 10.0));
        world.calls.burst = dice.maybe(0.2, |it| it.between(5.0, 100.0) as u32);
        if let Some(outage) = world.outage.as_mut().filter(|_| dice.chance(0.2)) {
            outage.fault = Slow;
        }
        let share = if capacity.is_none() { 0.15 } else { 0.0 };
        world.places = dice.maybe(share, |it| {
            (it.between(4.0, 200.0) as u32, it.pick(&[429, 503]))
        });
        let has_both = |it: &&mut Replicas| it.has_fallback && it.name != Some(Name::NeverResolves);
        if let Some(set) = world.replicas.as_mut().filter(has_both) {
            let faults = [Refused, Silent, Status(429), Status(500), Status(503)];
            set.fallback_fault = dice.maybe(0.25, |it| it.pick(&faults));
            if set.fallback_fault.is_some() && dice.chance(0.5) {
                world.off = Feature::Fallback;
            }
            if set.fallback_fault.is_none() && dice.chance(0.3) {
                set.fallback_fault = Some(dice.pick(&faults));
                set.fallback_outage = Some((dice.between(0.1, 30.0), dice.between(0.1, 60.0)));
            }
        }
        // A connection is refused before the server knows the route.
        if let Some(outage) = world.outage.as_mut().filter(|it| it.fault != Refused) {
            outage.is_of_route = world.calls.routes > 1 && dice.chance(0.3);
        }
        // A queue cannot keep to a timeout of which it is not told.
        let has_queue = world.features.pacing || world.features.wait_for_ready.is_some();
        world.calls.are_dropped = calls.deadlines.is_some() && !has_queue && dice.chance(0.3);
        world
    }

    pub fn is_slow(&self, call: u32) -> bool {
        self.is_among("slow", call, self.calls.slow.map(|it| it.0))
    }

    pub fn latency_of(&self, call: u32) -> f64 {
        let slow = self.calls.slow.filter(|_| self.is_slow(call));
        slow.map_or(self.calls.latency, |it| it.1)
    }

    /// How many times longer than is usual a call takes, for a uniform `draw` from 0 up to 1.
    pub fn spread(&self, draw: f64) -> f64 {
        (self.calls.spread).map_or(0.9 + 0.2 * draw, |it| it.powf(2.0 * draw - 1.0))
    }

    pub fn longest_latency(&self) -> f64 {
        self.calls.slow.map_or(self.calls.latency, |it| it.1) * self.calls.spread.unwrap_or(1.0)
    }

    pub fn features_on(&self) -> Vec<Feature> {
        let features = &self.features;
        let all = [
            (Feature::Pacing, features.pacing),
            (Feature::Breaker, features.breaker),
            (
                Feature::Ejection,
                features.ejection && self.replicas.is_some(),
            ),
            (Feature::WaitForReady, features.wait_for_ready.is_some()),
            (Feature::HealthCheck, features.health_check),
            (Feature::Hedging, features.hedging),
            (Feature::Bearer, self.logins.is_some()),
            (Feature::Balancing, self.replicas.is_some()),
            (
                Feature::Fallback,
                self.replicas.is_some_and(|it| it.fallback_fault.is_some()),
            ),
            (Feature::Fleet, features.pacing && self.fleet.is_some()),
        ];
        all.into_iter()
            .filter_map(|(feature, is_on)| is_on.then_some(feature))
            .collect()
    }

    pub fn members(&self) -> u32 {
        self.fleet.map_or(1, |it| it.members)
    }

    /// When the call of this `number` is made.
    pub fn start_of(&self, number: u32) -> f64 {
        let first = number - number % self.calls.burst.unwrap_or(1);
        self.calls.rate.map_or(0.0, |rate| f64::from(first) / rate)
    }

    /// The start and the end of the outage.
    pub fn outage_times(&self) -> Option<(f64, f64)> {
        let from = self.outage?.from * self.start_of(self.calls.count);
        Some((from, from + self.outage?.length))
    }

    /// The start and the end of the fallback's fault.
    pub fn fallback_fault_times(&self) -> Option<(f64, f64)> {
        let set = self.replicas.filter(|it| it.fallback_fault.is_some())?;
        let (from, length) = set.fallback_outage.unwrap_or((0.0, f64::INFINITY));
        Some((from, from + length))
    }

    /// A number from 0 up to 1 that depends only on the seed and on `what`, so both twins get the same.
    pub fn draw_for(&self, purpose: &str, what: [u64; 2]) -> f64 {
        let words = purpose.bytes().map(u64::from).chain(what);
        let mix = |hash: u64, word: u64| {
            (hash ^ word)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(29)
        };
        SmallRng::seed_from_u64(words.fold(self.seed, mix)).random()
    }

    /// Whether a call is among this `share` of them.
    pub fn is_among(&self, purpose: &str, call: u32, share: Option<f64>) -> bool {
        share.is_some_and(|share| self.draw_for(purpose, [call.into(), 0]) < share)
    }

    /// One of so many, which is the same for each attempt of a `call`.
    pub fn choice(&self, purpose: &str, call: u32, count: u32) -> u32 {
        (self.draw_for(purpose, [call.into(), 0]) * f64::from(count)) as u32
    }

    pub fn route_of(&self, call: u32) -> u32 {
        self.choice("route", call, self.calls.routes)
    }

    pub fn is_bad(&self, call: u32) -> bool {
        self.bad_few.is_some_and(|bad| match bad.by {
            Mark::Object => {
                let place = f64::from(call) / f64::from(self.calls.count);
                (0.3..0.3 + bad.share).contains(&place)
            }
            _ => self.is_among("bad", call, Some(bad.share)),
        })
    }

    pub fn deadline_of(&self, call: u32) -> Option<f64> {
        let (share, length) = self.calls.deadlines?;
        self.is_among("deadline", call, Some(share))
            .then_some(length + 1.5 * (self.latency_of(call) - self.calls.latency))
    }

    /// The worlds that are one step simpler.
    pub fn simpler(&self) -> Vec<Self> {
        let steps: &[fn(&mut Self)] = &[
            |it| it.replicas = None,
            |it| it.bad_few = None,
            |it| it.quota = None,
            |it| it.noise = None,
            |it| it.outage = None,
            |it| {
                it.outage
                    .iter_mut()
                    .for_each(|outage| outage.is_of_route = false)
            },
            |it| it.logins = None,
            |it| it.lookups = None,
            |it| it.capacity = None,
            |it| it.places = None,
            |it| it.fleet = None,
            |it| it.fleet.iter_mut().for_each(|fleet| fleet.members = 1),
            |it| it.fleet.iter_mut().for_each(|fleet| fleet.outage = None),
            |it| it.features.pacing = false,
            |it| it.features.at_most = None,
            |it| it.features.max_in_flight = None,
            |it| it.features.breaker = false,
            |it| it.features.ejection = false,
            |it| it.features.wait_for_ready = None,
            |it| it.features.health_check = false,
            |it| it.features.hedging = false,
            |it| it.features.one_attempt = false,
            |it| it.calls.deadlines = it.calls.deadlines.filter(|_| it.capacity.is_some()),
            |it| it.calls.writes = it.calls.writes.filter(|_| it.lookups.is_some()),
            |it| it.calls.are_dropped = false,
            |it| it.calls.answers = None,
            |it| it.calls.slow = None,
            |it| it.calls.spread = None,
            |it| it.calls.burst = None,
            |it| it.calls.has_priorities = false,
            |it| it.calls.gives_costs = false,
            |it| it.calls.routes = 1,
            |it| it.calls.accounts = 1,
            |it| it.bad_few.iter_mut().for_each(|bad| bad.wait = None),
            |it| it.quota.iter_mut().for_each(|quota| quota.spent_for = None),
            |it| {
                it.quota
                    .iter_mut()
                    .for_each(|quota| quota.has_costs = false)
            },
            |it| it.quota.iter_mut().for_each(|quota| quota.by = Owner::Tier),
            |it| it.replicas.iter_mut().for_each(|set| set.name = None),
            |it| it.replicas.iter_mut().for_each(|set| set.faulty = None),
            |it| {
                it.replicas
                    .iter_mut()
                    .for_each(|set| (set.fallback_fault, set.fallback_outage) = (None, None))
            },
            |it| {
                it.replicas.iter_mut().for_each(|set| {
                    set.has_fallback =
                        set.name == Some(Name::NeverResolves) || set.fallback_fault.is_some()
                })
            },
            |it| it.logins.iter_mut().for_each(|logins| logins.fault = None),
            |it| {
                it.logins
                    .iter_mut()
                    .for_each(|logins| logins.is_through_layer = false)
            },
            |it| {
                it.calls.count = if it.capacity.is_some() {
                    it.calls.count
                } else {
                    (it.calls.count / 2).max(100)
                }
            },
        ];
        let worlds = steps.iter().map(|step| {
            let mut world = self.clone();
            step(&mut world);
            world
        });
        worlds
            .filter(|it| it != self && it.features_on().contains(&it.off))
            .collect()
    }
}
