//! The task that carries a member's requests to the store, and the replies back to its gate.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use super::member::Demand;
use super::membership::Membership;
use super::protocol::{COMMAND_GAP, Request};
use super::store::Fleet;
use crate::rt::{Instant, Task, sleep, timeout};
use crate::shared::gate::Gate;
use crate::shared::pacing::configured::Configured;
use crate::shared::pacing::queue::PacedQueue;
use crate::shared::precedence::HIGH_RANK;
use crate::shared::{CallInfo, Key};

/// A member goes on by itself if a command is unanswered for this long.
const PATIENCE: Duration = Duration::from_millis(500);

type ConfiguredGate = Gate<PacedQueue<Configured>>;

#[derive(Clone)]
struct Courier {
    gate: Weak<ConfiguredGate>,
    fleet: Fleet,
    key: Arc<str>,
    needs_lease: Arc<Notify>,
}

enum Next {
    Send(Request),
    LookAgain,
    AwaitCall,
}

/// Gives the member of a `gate` its task, unless it has one. That ends with the gate.
pub(in crate::shared::pacing) fn attach(gate: &Arc<ConfiguredGate>, call: &dyn CallInfo) {
    gate.update(|paced, _| {
        if let Some(membership) = (paced.limit.membership.as_mut()).filter(|it| it.task.is_none()) {
            let courier = Courier {
                gate: Arc::downgrade(gate),
                fleet: membership.fleet.clone(),
                key: membership.fleet.key(partition(call)),
                needs_lease: membership.needs_lease.clone(),
            };
            membership.phase = call.draw();
            membership.task = Some(Task::new(move || courier.clone().run()));
        }
    });
}

/// The key of the call's partition, as each process makes it.
fn partition(call: &dyn CallInfo) -> Key {
    let (scope, origin) = (call.scope(), call.name().origin.to_ascii_lowercase());
    let host = origin.strip_suffix(":443").or(origin.strip_suffix(":80"));
    match scope.partition == scope.origin {
        true => Key::portable(&host.unwrap_or(&origin)),
        false => scope.partition,
    }
}

impl Courier {
    async fn run(self) {
        while let Some(next) = self.next() {
            match next {
                Next::Send(request) => self.send(request).await,
                Next::LookAgain => _ = timeout(COMMAND_GAP, self.needs_lease.notified()).await,
                Next::AwaitCall => self.needs_lease.notified().await,
            }
        }
    }

    fn next(&self) -> Option<Next> {
        let gate = self.gate.upgrade()?;
        // Each call has the gate, and so do its table and this function.
        let has_calls = Arc::strong_count(&gate) > 2;
        gate.update(|paced, queue| {
            let demand = Demand {
                has_calls,
                waiting: queue.len(),
                urgent: queue.up_to(HIGH_RANK).calls as usize,
                costs: queue.costs(),
                room: paced.limit.room(),
            };
            let member = &mut paced.limit.membership.as_mut()?.member;
            Some(match member.request(demand, Instant::now()) {
                Some(request) => Next::Send(request),
                None if has_calls || member.has_leases() => Next::LookAgain,
                None => Next::AwaitCall,
            })
        })
    }

    async fn send(&self, request: Request) {
        let (gap, mut reply) = (
            sleep(COMMAND_GAP),
            pin!(self.fleet.send(self.key.clone(), &request)),
        );
        // It waits on for a late reply, or else a slow handshake would never be completed.
        let result = match timeout(PATIENCE, &mut reply).await {
            Some(result) => result,
            None => {
                self.lose_store("it is slow to answer");
                reply.await
            }
        };
        match result {
            Ok(reply) => {
                self.fleet.log_reply(&request, &reply);
                self.update(|it, now| it.member.answered(&request, reply, now));
            }
            Err(error) => self.lose_store(&error.to_string()),
        }
        gap.await;
    }

    fn lose_store(&self, reason: &str) {
        self.fleet.log_away(reason);
        self.update(|it, now| it.member.lose_store(it.phase, now));
    }

    fn update(&self, change: impl FnOnce(&mut Membership, Instant)) {
        if let Some(gate) = self.gate.upgrade() {
            let membership = |it: &mut Membership| change(it, Instant::now());
            gate.update(|paced, _| paced.limit.membership.as_deref_mut().map(membership));
        }
    }
}
