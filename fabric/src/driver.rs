//! The thread that runs the machine over real rails.

use std::{sync::Arc, task::Waker, thread, time::Duration};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{
    machine::{Action, Event, Time},
    ofi::{Endpoint, trim_heap},
    rail::Rail,
    shared::{Known, Shared, now},
    wire::Key,
};

/// How long closing waits for messages that are still under way.
const CLOSING: Duration = Duration::from_millis(500);
/// A sleep this long means that no peer is active.
const IDLE: Duration = Duration::from_secs(2);
/// A provider with no wait descriptor is polled after a fraction of the time since it last had
/// news, within these bounds.
const FASTEST_POLL: Duration = Duration::from_micros(50);
const SLOWEST_POLL: Duration = Duration::from_millis(20);
/// A provider that wakes us this often in a row with nothing to show is slowed down.
const MAX_FALSE_ALARMS: u32 = 256;

pub(crate) struct Driver {
    shared: Arc<Shared>,
    key: Key,
    rails: Vec<Rail>,
    close_at: Option<Time>,
    news_at: Time,
    trimmed_at: Time,
    false_alarms: u32,
}

impl Driver {
    pub fn new(shared: Arc<Shared>, key: Key, rails: Vec<Rail>) -> Self {
        Self {
            shared,
            key,
            rails,
            close_at: None,
            news_at: now(),
            trimmed_at: now(),
            false_alarms: 0,
        }
    }

    pub fn run(mut self) {
        loop {
            // Packets come before timers, so that a delay of ours is not blamed on a rail.
            self.receive();
            let (timeout, finished) = self.act();
            let now = now();
            let retry = self.rails.iter_mut().filter_map(|rail| rail.flush(now, &self.key)).min();
            if finished {
                return;
            }
            self.sleep([timeout, retry, self.close_at].into_iter().flatten().min());
        }
    }

    fn receive(&mut self) {
        let now = now();
        for (index, rail) in self.rails.iter_mut().enumerate() {
            let completions = rail.progress(now, |bytes| {
                self.shared.state.lock().machine.handle(now, Event::Packet { rail: index, bytes });
            });
            if completions > 0 {
                (self.news_at, self.false_alarms) = (now, 0);
            }
        }
    }

    /// Carries out the machine's actions. Returns its timeout, and whether it is time to stop.
    fn act(&mut self) -> (Option<Time>, bool) {
        let (mut wakers, mut for_rails) = (Vec::new(), Vec::new());
        let now = now();
        let mut state = self.shared.state.lock();
        state.machine.handle(now, Event::Tick);
        if state.closing {
            self.close_at.get_or_insert(now + CLOSING);
            state.machine.handle(now, Event::Closing);
        }
        while let Some(action) = state.machine.poll_action() {
            match action {
                Action::Deliver(peer, bytes) => {
                    state.unread.push_back((peer, bytes));
                    wakers.extend(state.receivers.drain().map(|entry| entry.1));
                }
                Action::Finish(message, result) => wakers.extend(state.finish(message, result)),
                Action::Learn(peer, address) => {
                    state.vector.entry(peer).or_insert(Known { address, inserted: false });
                }
                Action::Forget(peer) => {
                    if state.vector.get(&peer).is_some_and(|known| !known.inserted) {
                        state.vector.remove(&peer);
                    }
                    for_rails.push(action);
                }
                Action::Transmit { .. } | Action::Redial(_) => for_rails.push(action),
            }
        }
        state.needs_bell = true;
        let timeout = state.machine.poll_timeout();
        let finished = self.close_at.is_some_and(|at| now >= at || !state.machine.is_delivering());
        drop(state);

        wakers.into_iter().for_each(Waker::wake);
        for action in for_rails {
            match action {
                Action::Transmit { link, to, packet } => {
                    self.rails[link.rail].enqueue(link, to, packet)
                }
                Action::Redial(link) => self.rails[link.rail].redial(now, link),
                Action::Forget(peer) => self.rails.iter_mut().for_each(|rail| rail.forget(peer)),
                Action::Deliver(..) | Action::Finish(..) | Action::Learn(..) => {}
            }
        }
        (timeout, finished)
    }

    fn sleep(&mut self, until: Option<Time>) {
        let now = now();
        let mut wait = until.map_or(Duration::MAX, |until| until.saturating_sub(now));
        let mut endpoints: Vec<&mut Endpoint> =
            self.rails.iter_mut().flat_map(Rail::endpoints).collect();
        if wait > IDLE && self.trimmed_at < self.news_at {
            self.trimmed_at = now;
            trim_heap();
            endpoints.iter_mut().for_each(|endpoint| endpoint.trim());
        }
        for endpoint in &mut endpoints {
            if !endpoint.arm() {
                wait = Duration::ZERO;
            } else if endpoint.descriptor().is_none() {
                wait = wait.min(((now - self.news_at) / 8).clamp(FASTEST_POLL, SLOWEST_POLL));
            }
        }
        if self.false_alarms > MAX_FALSE_ALARMS {
            thread::sleep(Duration::from_millis(1));
        }

        endpoints.retain(|endpoint| endpoint.descriptor().is_some());
        let mut descriptors: Vec<_> =
            (endpoints.iter().filter_map(|endpoint| endpoint.descriptor()))
                .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
                .chain([PollFd::new(&self.shared.bell, PollFlags::IN)])
                .collect();
        // A signal only makes the loop go round once more.
        let timed_out = poll(&mut descriptors, Timespec::try_from(wait).ok().as_ref()) == Ok(0);
        let mut ready: Vec<_> = descriptors.iter().map(|one| !one.revents().is_empty()).collect();
        if ready.pop() == Some(true) {
            let _ = rustix::io::read(&self.shared.bell, &mut [0; 8]);
        }
        let slept = timed_out && !wait.is_zero();
        self.false_alarms = if slept { 0 } else { self.false_alarms.saturating_add(1) };
        for (endpoint, ready) in endpoints.into_iter().zip(ready) {
            // Some providers have timers of their own, which run only when they are polled.
            if ready || slept {
                endpoint.disarm();
            }
        }
    }
}

/// However the thread ends, no request is left waiting for it.
impl Drop for Driver {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.closed = true;
        let mut wakers: Vec<_> = state.receivers.drain().map(|entry| entry.1).collect();
        wakers.extend(state.tickets.values_mut().filter_map(|ticket| ticket.waker.take()));
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}
