//! Lays the parts of ordered rounds end to end, and makes the orders that build them.

use futures::future::join_all;
use rustix::io::Errno;

use crate::env::Env;
use crate::peers::unexpected;
use crate::wire::rounds::{Call, Carried, Part, Placing, Stretch, Stretches, lost_task};
use crate::wire::{Order, Reply, Request};
use crate::{Error, RankId, Result};

#[derive(Default)]
pub struct Plan {
    pub orders: Vec<(RankId, Order)>,
    /// For each order, the first task that it is for.
    pub tasks: Vec<usize>,
    /// For each share in file order, the position of its order.
    pub sequence: Vec<usize>,
}

/// Binds the offers that carry their parts, and fetches those. `placing` lacks only each offer's number.
pub async fn plan(env: &Env, placing: Placing, parts: &[Part]) -> Result<Plan> {
    let fetch = async |(task, part): (usize, &Part)| {
        if !part.carried {
            return Ok(None);
        }
        let call = Call::Hand(Placing { offer: part.offer, ..placing });
        let len: u64 = part.lens.iter().sum();
        let cause = match env.peers.call(part.rank, Request::Round(call)).await {
            Ok(Reply::Carried(it)) if it.bytes.len() as u64 == len => return Ok(Some(it)),
            Ok(reply) => unexpected(&reply),
            Err(error) => Error::new(Errno::IO, error.to_string()),
        };
        Err(lost_task(task, &cause))
    };
    let fetched = join_all(parts.iter().enumerate().map(fetch)).await;
    Ok(lay_out(env.me, placing, parts, fetched.into_iter().collect::<Result<_>>()?))
}

/// A staged part is a share of its own rank's. Carried parts that are neighbours make one of the owner's.
fn lay_out(me: RankId, placing: Placing, parts: &[Part], fetched: Vec<Option<Carried>>) -> Plan {
    let (mut plan, mut runs) = (Plan::default(), Vec::new());
    // Among the orders if it is staged, and otherwise among the runs.
    let mut places = Vec::new();
    for (task, (part, carried)) in parts.iter().zip(fetched).enumerate() {
        places.push(if part.carried { runs.len() } else { plan.tasks.len() });
        runs.extend(carried);
        plan.tasks.extend((!part.carried).then_some(task));
    }
    let (own, mut end) = (plan.tasks.len(), placing.offset);
    let (mut offsets, mut stretches) = (vec![Vec::new(); own], Vec::<Stretch>::new());
    for round in 0..placing.rounds as usize {
        for (part, &place) in parts.iter().zip(&places) {
            let len = part.lens[round];
            if !part.carried {
                offsets[place].push(end);
                plan.sequence.push(place);
            } else if len > 0 {
                if plan.sequence.last() != Some(&own) {
                    stretches.push(Stretch { offset: end, parts: Vec::new() });
                    plan.sequence.push(own);
                }
                stretches.last_mut().expect("one is open").parts.push((place as u32, len));
            }
            end += len;
        }
    }
    for (&task, offsets) in plan.tasks.iter().zip(offsets) {
        let Part { rank, offer, .. } = parts[task];
        plan.orders.push((rank, Order::Part(Placing { offer, ..placing }, offsets)));
    }
    if !stretches.is_empty() {
        let Placing { file, epoch, wall_time, .. } = placing;
        plan.orders
            .push((me, Order::Carried(Stretches { file, epoch, wall_time, runs, stretches })));
        plan.tasks.extend(parts.iter().position(|part| part.carried));
    }
    plan
}
