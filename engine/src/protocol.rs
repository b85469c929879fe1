//! One rank of the merge protocol, as its driver sees it.
//!
//! A driver feeds a [`Rank`] [`Event`]s and carries out its [`Action`]s. The rank reads its journal directly,
//! but has no clock and reaches neither the backing nor the network: the same journal and events, in the
//! same order, always give the same actions.
//!
//! Messages may be lost, doubled, delayed and reordered. Operations may finish in any order.

use std::rc::Rc;
use std::sync::Arc;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::executor::LocalPool;
use futures::future::join_all;
use rustix::io::Errno;

pub use crate::command::{Action, Command, Event, Outcome, PartStep, StripeRead};
use crate::editor::Editor;
use crate::env::Env;
use crate::error::Kind;
use crate::format::layout::Name;
use crate::format::listing::{Head, Listing};
use crate::journal::Journal;
use crate::member::{Member, Opener, Router, Spiller, holder, tend};
use crate::operations::Operations;
use crate::owner::{Owners, Query};
use crate::peers::{Incoming, Peers, tree};
use crate::releases::Releases;
use crate::report::Report;
pub use crate::report::{Counters, Incident, PeerStatus, Status};
use crate::runtime::{MAX_RESTARTS, Runtime, backoff};
pub use crate::settings::{MAX_BLOCK, Settings, Tree};
use crate::sharing::{Coordinator, Parts, Stripes, build_carried};
pub use crate::sharing::{STRIPE, TICK};
use crate::sizes::Sizes;
use crate::stage::Stage;
use crate::store::Known;
use crate::wire::rounds::Call;
pub use crate::wire::rounds::{Seat, Want};
use crate::wire::{Answer, Cut, Order, Reply, Request};
pub use crate::wire::{Ask, Edit, Edition, Message, Purpose, WIRE_VERSION};
use crate::{Error, RankId, Result, Stamp, builder};

/// One incarnation's part in merging all the files of a backing.
pub struct Rank {
    tasks: LocalPool,
    roles: Rc<Roles>,
}

/// Hands each command and request to the role that it is for. It has no state of its own.
struct Roles {
    env: Rc<Env>,
    owners: Rc<Owners>,
    router: Rc<Router>,
    opener: Opener,
    spiller: Rc<Spiller>,
    editor: Editor,
    sizes: Rc<Sizes>,
    releases: Releases,
    parts: Parts,
    coordinator: Rc<Coordinator>,
    stripes: Rc<Stripes>,
}

impl Rank {
    /// `seed` must differ between incarnations: file ids are drawn from it and from `me`.
    pub fn new(me: RankId, settings: Settings, journal: Arc<Journal>, seed: u64) -> Self {
        let (tasks, (incoming, requests)) = (LocalPool::new(), mpsc::unbounded());
        let runtime = Runtime::new(tasks.spawner(), seed);
        let report = Report::new(runtime.clone(), journal.clone());
        let disk = Operations::new(me, runtime.clone(), settings.block / 4);
        let stage = Stage::new((me, &settings), runtime.clone(), disk.clone(), report.clone());
        let handles = (runtime.clone(), disk.clone(), stage.clone(), report.clone());
        let peers = Peers::new((me, &settings), handles, incoming);
        let env = Rc::new(Env { me, settings, journal, runtime, report, disk, stage, peers });
        let owners = Owners::new(env.clone());
        let router = Router::new(env.clone(), owners.clone());
        let roles = Rc::new(Roles {
            opener: Opener::new(router.clone()),
            spiller: Spiller::new(env.clone()),
            editor: Editor::new(router.clone()),
            sizes: Sizes::new(router.clone()),
            releases: Releases::new(env.clone()),
            parts: Parts::new(router.clone()),
            coordinator: Coordinator::new(router.clone()),
            stripes: Stripes::new(env.clone()),
            env,
            owners,
            router,
        });
        roles.env.runtime.spawn(roles.clone().dispatch(requests));
        roles.env.runtime.spawn(roles.clone().tend_stage());
        roles.env.runtime.spawn(roles.spiller.clone().run());
        Self { tasks, roles }
    }

    /// `now` must be read after the event happened, on the clock that stamps the journal's records.
    pub fn handle(&mut self, now: Stamp, event: Event) {
        let (roles, Env { runtime, peers, journal, .. }) = (self.roles.clone(), &*self.roles.env);
        runtime.advance(now);
        match event {
            Event::Command { id, command } => runtime.spawn(async move {
                let result = roles.obey(command).await;
                roles.env.runtime.act(Action::Finished { id, result });
            }),
            Event::Message { from, message } => peers.receive(from, message),
            Event::Performed { id, result } => runtime.performed(id, result),
            Event::Journal => {
                let woken =
                    journal.take_woken().filter_map(|(key, id)| roles.router.members.get(key, id));
                woken.for_each(|member| member.changed.raise());
                roles.spiller.due.raise();
            }
            Event::Timeout => {}
        }
        self.tasks.run_until_stalled();
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.roles.env.runtime.next_action()
    }

    pub fn poll_timeout(&self) -> Option<Stamp> {
        self.roles.env.runtime.next_timeout()
    }

    pub fn status(&self, now: Stamp) -> Status {
        let Env { peers, report, settings, .. } = &*self.roles.env;
        Status { peers: peers.status(now), ..report.status(now, settings.deadline) }
    }
}

impl Roles {
    async fn dispatch(self: Rc<Self>, mut requests: mpsc::UnboundedReceiver<Incoming>) {
        while let Some(Incoming { from, relay, request, reply }) = requests.next().await {
            let roles = self.clone();
            let serve = async move { _ = reply.send(roles.serve(from, relay, request).await) };
            self.env.runtime.spawn(serve);
        }
    }

    #[expect(clippy::unit_arg, reason = "`done` marks the requests that have nothing to reply")]
    async fn serve(&self, from: RankId, relay: Option<RankId>, request: Request) -> Result<Reply> {
        let Self { env, router, editor, parts, coordinator, .. } = self;
        let (members, done) = (&router.members, |()| Reply::Done);
        Ok(match request {
            Request::Ping => Reply::Done,
            Request::Relay { root, depth, legs } => {
                tree::relay(&env.peers, (root, from), depth, legs).await
            }
            Request::Job(..) if env.runtime.is_leaving() => Reply::Answer(Answer::NotOwner),
            Request::Job(file, job) => {
                let query = Query { from, file, job, anchor: None, over: None, because: None };
                Reply::Answer(self.owners.submit(query).await?)
            }
            Request::Petition(file, ask) => Reply::Granted(router.grant(file, ask).await),
            Request::Measure(file, head) => Reply::Measured(self.sizes.measure(file, head).await?),
            Request::Extents(file, of) => Reply::Extents(holder::extents(env, members, file, &of)),
            Request::Cut(cut @ Cut { file, until, fence, .. }) => {
                let stopped = |epoch| env.stage.fence(file, epoch) && !editor.doubts(file, epoch);
                let quiet = fence.is_none_or(stopped);
                let (streams, withheld) = holder::answer_cut(router, &cut).await;
                Reply::Cut { until, quiet, streams, withheld }
            }
            Request::Notice(notice) => {
                members.take_notice(&notice);
                done(members.set_relay(notice.file, relay))
            }
            Request::Unwritten(notice) => done(holder::take_unwritten(env, &notice)),
            Request::Gone { file, discard } => done(members.take_gone(file, discard)),
            Request::Build(order) => match *order {
                Order::ByTime(order) => Box::pin(builder::build(env, from, &order)).await?,
                Order::Part(placing, offsets) => parts.build(placing, &offsets)?,
                Order::Carried(_) if from != env.me => {
                    return Err(Error::new(Errno::PROTO, "only an owner builds carried parts"));
                }
                Order::Carried(order) => Box::pin(build_carried(env, order)).await?,
            },
            Request::Write(ticket, pin, len) => done(builder::write(env, ticket, pin, len).await?),
            Request::WriteEntry(file, head, at) => done(env.stage.index(file, head, at).await?),
            Request::Discard(ticket) => done(env.stage.discard(ticket)),
            Request::Fetch(key, window, most) => holder::fetch(router, key, window, most).await?,
            Request::Read(key, stream, from, len) => {
                Reply::Bytes(match env.stage.kept.find(key, stream, from, len) {
                    Some(bytes) => bytes,
                    None => holder::read(router, (key, stream), from, len).await?,
                })
            }
            Request::Keep(file, epoch, at, bytes) => {
                done(builder::keep(env, file, epoch, at, bytes)?)
            }
            Request::Bind(binding) => Reply::Bound(editor.bind(binding)),
            Request::Made(file, id) => done(editor.made(file, id)),
            Request::Round(Call::Offer { offer, wait, state }) => {
                Reply::Verdict(coordinator.take(from, offer, wait, state).await?)
            }
            Request::Round(Call::Hand(placing)) => Reply::Carried(parts.hand_over(placing)?),
            Request::Round(Call::Leave(number)) => done(coordinator.withdraw((from, number))),
            Request::Round(Call::Stands { offer, round }) => done(parts.promise(offer, round)?),
            Request::Release => done(self.releases.serve().await?),
            Request::Stripe(edition, at) => Reply::Bytes(self.stripes.serve(edition, at).await?),
        })
    }

    async fn obey(&self, command: Command) -> Result<Outcome> {
        let (env, router, members) = (&*self.env, &self.router, &self.router.members);
        let (store, done) = (env.disk.store(), Ok(Outcome::Done));
        let or_unmanaged = |error: Error| {
            if error.kind() == Kind::Nameless { Ok(Outcome::Unmanaged) } else { Err(error) }
        };
        match command {
            Command::Start { dead } => {
                env.stage.create().await?;
                dead.into_iter().for_each(|rank| env.peers.suspect(rank, None));
                for info in env.journal.streams() {
                    env.runtime.spawn(tend::tend(router.clone(), members.enrol(info)));
                }
            }
            Command::Open(anchor) => return self.opener.open(&anchor).await.or_else(or_unmanaged),
            Command::Edit(anchor, edit) => {
                return self.editor.edit(&anchor, edit).await.or_else(or_unmanaged);
            }
            Command::Sync(Some(key)) => tend::sync_all(router, members.with_key(key)).await?,
            Command::Sync(None) => tend::sync_all(router, members.chosen(|_| true)).await?,
            Command::SyncRecovered => self.drain(|member| member.info.id.rank != env.me).await?,
            Command::Ask(file, ask) => _ = router.ask(file, ask).await?,
            Command::Measure(file, head) => {
                return self.sizes.measure(file, head).await.map(Outcome::Measured);
            }
            Command::Unlinked(listing) => {
                let Some((file, head)) = listing.file().zip(listing.head()) else { return done };
                if listing.is_active() || store.remove_state(file.key, head, false).await?.is_none()
                {
                    router.ask(file, Ask::Barrier(Purpose::Edit)).await?;
                    // If it came to rest meanwhile, no owner can tell that it has no name.
                    let now = store.listing(file.key).await?;
                    let rests = |head: &Head| head.id == file.id && head.owner().is_none();
                    if let Some(head) = now.head().filter(|head| rests(head) && !now.is_active()) {
                        store.remove_state(file.key, head, false).await?;
                    }
                }
            }
            Command::Settle(key) => match store.locate(key.0).await? {
                Known::Yes((file, head)) => {
                    _ = router.ask(file, Ask::Settle(head.epoch.next())).await?
                }
                // A purge may have left the directory empty.
                Known::No(_) => store.clear(&Listing { key, ..Listing::default() }).await?,
            },
            Command::Release(ranks, since) => self.releases.ask(ranks, since).await?,
            Command::NextReleases => return Ok(self.releases.next_pass().await),
            Command::Stop => self.stop().await?,
            Command::Part(id, step) => return Box::pin(self.parts.step(id, step)).await,
            Command::Stripe(wanted) => return self.stripes.read(wanted).await,
        }
        done
    }

    /// Merges the chosen streams, which take no more records, and waits for them to end.
    async fn drain(&self, chosen: impl Fn(&Member) -> bool) -> Result<()> {
        let members = &self.router.members;
        tend::sync_all(&self.router, members.chosen(&chosen)).await?;
        members.vacated.until(|| !members.any(&chosen)).await;
        Ok(())
    }

    async fn stop(&self) -> Result<()> {
        let Env { me, journal, runtime, stage, disk, report, .. } = &*self.env;
        self.parts.close();
        journal.shut(runtime.now());
        self.router.members.chosen(|_| true).iter().for_each(|member| member.changed.raise());
        self.drain(|_| true).await?;
        self.spiller.step().await?;
        runtime.leave();
        self.stripes.stop().await;
        for attempt in 0..MAX_RESTARTS {
            self.owners.resign().await;
            if stage.is_empty() {
                return disk.store().unlink(&Name::stage(*me)).await;
            }
            runtime.sleep(backoff(attempt) - backoff(0)).await;
            self.settle(Stamp::MAX).await?;
        }
        let needed = || Error::new(Errno::BUSY, "other ranks still need this one's stage log");
        Err(report.with(|status| status.last_error.clone()).unwrap_or_else(needed))
    }

    /// Asks for the epochs that end the reservations from before `before`.
    async fn settle(&self, before: Stamp) -> Result<()> {
        let ask = |(file, until)| self.router.ask(file, Ask::Settle(until));
        let answers = join_all(self.env.stage.unattended(before).into_iter().map(ask)).await;
        answers.into_iter().try_for_each(|answer| answer.map(drop))
    }

    /// Sees that reservations end, and gives room back once the rank is quiet.
    async fn tend_stage(self: Rc<Self>) {
        let Env { runtime, stage, report, journal, settings, .. } = &*self.env;
        let staged = || report.with(|status| status.counters.staged_bytes);
        let mut quiet = true;
        loop {
            if quiet && stage.is_empty() {
                stage.reserved.wait().await;
            }
            let (before, bytes) = (runtime.now(), staged());
            runtime.sleep(settings.linger).await;
            self.settle(before).await.unwrap_or_else(|error| report.error(&error));
            quiet = staged() == bytes;
            if quiet {
                stage.shrink().await;
                journal.trim();
            }
        }
    }
}
