//! The conversation with one peer: sessions, acknowledgements, heartbeats and the choice of link.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    Action, Common, LinkId, MessageId, Time,
    inbox::Inbox,
    link::{BULK, Link},
    outbox::Outbox,
    weight,
};
use crate::{
    Address, Error, MAX_RAILS, PeerId,
    wire::{Header, Kind, Packet, Seen},
};

/// Heartbeats go on for this long after the last message.
const LINGER: Duration = Duration::from_secs(3);
/// A peer that is silent for this long is forgotten.
pub(super) const FORGET: Duration = Duration::from_secs(120);
/// How long an acknowledgement waits for a reply to ride on, and for how many packets at most.
const ACKNOWLEDGEMENT_DELAY: Duration = Duration::from_millis(1);
const ACKNOWLEDGE_EVERY: usize = 16;
const GREETING_PAUSE: Duration = Duration::from_millis(50);
/// TCP backs off for up to minutes, so a link that is down gets a new connection this often.
const REDIAL: Duration = Duration::from_secs(2);
/// Slower if no link is up: the peer may be stopped, and must accept them all when it wakes.
const REDIAL_SILENT_PEER: Duration = Duration::from_secs(3);

/// An acknowledgement that we owe.
struct Owed {
    due: Time,
    /// The rail to prefer, or `None` for all.
    rail: Option<usize>,
    packets: usize,
}

pub(super) struct Peer {
    id: PeerId,
    address: Arc<Address>,
    session: u64,
    /// 0 until the peer has quoted `session`.
    remote_session: u64,
    pub links: Vec<Link>,
    pub outbox: Outbox,
    pub inbox: Inbox,
    seen: Vec<Seen>,
    owed: Option<Owed>,
    /// For each of the peer's links, the session last greeted back and when to do so again.
    greeted: [(u64, Time); MAX_RAILS],
    /// The floor that the peer has heard of, or can work out from what it delivered.
    floor_told: u64,
    active_until: Time,
    pub forget_at: Time,
    /// Whether the driver's address vector has been told of this peer.
    pub announced: bool,
    /// This peer's entry among the machine's timers.
    pub timer: Time,
}

impl Peer {
    pub fn new(
        now: Time,
        id: PeerId,
        address: Arc<Address>,
        common: &mut Common,
    ) -> Result<Self, Error> {
        let pairs = common.address.pair(id, &address)?;
        Ok(Self {
            id,
            address,
            session: common.new_session(),
            remote_session: 0,
            links: pairs.into_iter().map(Link::new).collect(),
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            seen: Vec::new(),
            owed: None,
            greeted: Default::default(),
            floor_told: 0,
            active_until: now,
            forget_at: now + FORGET,
            announced: false,
            timer: now,
        })
    }

    /// Forgets all but the messages that are still to be sent.
    pub fn renew(&mut self, now: Time, common: &mut Common) {
        self.session = common.new_session();
        self.adopt(0, common);
        self.links.iter_mut().for_each(Link::renew);
        self.forget_at = now + FORGET;
    }

    fn adopt(&mut self, remote_session: u64, common: &mut Common) {
        self.remote_session = remote_session;
        self.inbox = Inbox::default();
        self.seen.clear();
        self.owed = None;
        // The peer no longer knows whether it delivered these, so a resend could double them.
        while let Some(message) = self.outbox.pop_started() {
            common.finish(message, Err(Error::Expired(self.id)));
        }
    }

    pub fn is_reachable(&self, now: Time) -> bool {
        self.links.iter().any(|link| link.is_up(now))
    }

    fn is_active(&self, now: Time) -> bool {
        now < self.active_until || !self.outbox.is_empty()
    }

    pub fn send(&mut self, now: Time, message: MessageId, bytes: super::Content) {
        self.active_until = now + LINGER;
        self.outbox.push(now, message, bytes);
    }

    /// Takes an authentic packet. Returns false if it is refused as old or repeated.
    pub fn receive(
        &mut self,
        now: Time,
        rail: usize,
        header: &Header,
        payload: &[u8],
        common: &mut Common,
    ) -> bool {
        if header.from_session < self.remote_session {
            return false;
        }
        if header.to_session != self.session {
            let greets = matches!(header.kind, Kind::Greeting(_));
            if greets {
                self.answer_greeting(now, header, common);
            }
            return greets;
        }
        if header.from_session > self.remote_session {
            self.adopt(header.from_session, common);
        }
        let link = usize::from(header.link);
        self.seen.resize(self.seen.len().max(link + 1), Seen::default());
        if !self.seen[link].is_new(header.number) {
            return false;
        }

        self.forget_at = now + FORGET;
        if header.waiting {
            self.active_until = now + LINGER;
            if !std::mem::replace(&mut self.announced, true) {
                common.actions.push_back(Action::Learn(self.id, self.address.clone()));
            }
        }
        self.take_acknowledgements(now, header, common);
        self.inbox.skip_to(header.floor);
        // A chunk that finds no room counts as lost, and comes again after the next heartbeat.
        if self.take_chunk(rail, header, payload, common) {
            self.seen[link].record(header.number);
            if header.kind != Kind::Acknowledgement {
                // If the peer is still waiting, our usual way back may be what has failed.
                let overdue = header.kind == Kind::Heartbeat && header.waiting;
                self.owe(now, (!overdue).then_some(rail), payload.len() >= BULK);
            }
        }
        while let Some(bytes) = self.inbox.pop() {
            common.unread += weight(bytes.len());
            common.actions.push_back(Action::Deliver(self.id, bytes));
            self.owed.get_or_insert(Owed { due: now, rail: Some(rail), packets: 0 });
        }
        true
    }

    /// The greeting may be a replay, so we believe none of it until our session is quoted back.
    fn answer_greeting(&mut self, now: Time, greeting: &Header, common: &mut Common) {
        // On waking we may find hundreds of them, of which one is enough.
        let (session, until) = &mut self.greeted[usize::from(greeting.link)];
        if *session == greeting.from_session && now < *until {
            return;
        }
        (*session, *until) = (greeting.from_session, now + GREETING_PAUSE);
        self.active_until = now + LINGER;
        let mut seen = vec![Seen::default(); usize::from(greeting.link) + 1];
        seen[usize::from(greeting.link)].record(greeting.number);
        for link in 0..self.links.len() {
            let ours = self.header(now, link, common.greeting(), common);
            let to_session = greeting.from_session;
            let header = Header { to_session, delivered: 0, seen: seen.clone(), ..ours };
            self.transmit(header, Bytes::new(), common);
        }
    }

    fn take_acknowledgements(&mut self, now: Time, header: &Header, common: &mut Common) {
        for (link, &seen) in self.links.iter_mut().zip(&header.seen) {
            link.acknowledge(now, seen, |chunk, arrived| self.outbox.settle(chunk, arrived));
        }
        while let Some(message) = self.outbox.pop_below(header.delivered) {
            common.finish(message, Ok(()));
        }
        self.floor_told = self.floor_told.max(header.delivered);
    }

    fn take_chunk(
        &mut self,
        rail: usize,
        header: &Header,
        payload: &[u8],
        common: &mut Common,
    ) -> bool {
        let Kind::Chunk { message, length, index } = header.kind else { return true };
        common.rails[rail].received_bytes += payload.len() as u64;
        let held = common.unread + common.partial + self.inbox.weight;
        self.inbox.accept(message, length as usize, index as usize, payload, held)
    }

    fn owe(&mut self, now: Time, rail: Option<usize>, urgent: bool) {
        let owed =
            self.owed.get_or_insert(Owed { due: now + ACKNOWLEDGEMENT_DELAY, rail, packets: 0 });
        owed.rail = owed.rail.and(rail);
        owed.packets += 1;
        if urgent || owed.packets >= ACKNOWLEDGE_EVERY {
            owed.due = now;
        }
    }

    pub fn hasten_acknowledgement(&mut self, now: Time) {
        if let Some(owed) = &mut self.owed {
            owed.due = now;
        }
    }

    pub fn expire(&mut self, now: Time, common: &mut Common) {
        while let Some(message) = self.outbox.pop_expired(now) {
            common.finish(message, Err(Error::Expired(self.id)));
        }
    }

    /// Does all that is due, and sends all that the links have room for.
    pub fn flush(&mut self, now: Time, common: &mut Common) {
        self.watch_links(now, common);
        self.send_chunks(now, common);
        // Later messages may be whole at the peer, and waiting behind one that we gave up.
        let skipped = !self.outbox.is_empty() && self.outbox.floor() > self.floor_told;
        for index in 0..self.links.len() {
            let link = &self.links[index];
            let up = link.is_up(now);
            if (self.is_active(now) && link.heartbeat_at(now, self.outbox.waiting_since()) <= now)
                || (skipped && up)
            {
                let kind = if up { Kind::Heartbeat } else { common.greeting() };
                self.emit(now, index, kind, Bytes::new(), common);
            }
        }
        if let Some(Owed { rail, .. }) = self.owed.take_if(|owed| owed.due <= now) {
            let all = 0..self.links.len();
            let up = all.clone().filter(|&link| self.links[link].is_up(now));
            let best = rail.and_then(|rail| up.min_by_key(|&link| self.links[link].rail != rail));
            for link in best.map_or(all, |link| link..link + 1) {
                self.emit(now, link, Kind::Acknowledgement, Bytes::new(), common);
            }
        }
    }

    fn watch_links(&mut self, now: Time, common: &mut Common) {
        let active = self.is_active(now);
        let pause = if self.is_reachable(now) { REDIAL } else { REDIAL_SILENT_PEER };
        for (index, link) in self.links.iter_mut().enumerate() {
            if link.silent_at().is_some_and(|at| at <= now) {
                tracing::debug!(peer = %self.id, rail = link.rail, "no answer on a rail");
                link.go_down(now).for_each(|chunk| self.outbox.settle(chunk, false));
            }
            if active && link.redial_at.is_some_and(|at| at <= now) {
                link.redial_at = Some(now + pause);
                link.asked_at = None;
                let id = LinkId { peer: self.id, index: index as u8, rail: link.rail };
                common.actions.push_back(Action::Redial(id));
            }
        }
    }

    /// Each chunk goes where it should arrive first, even if it must wait for room there. While a
    /// preferred rail works, the others stand by.
    fn send_chunks(&mut self, now: Time, common: &mut Common) {
        let first_preferred = common.address.rails.len();
        let works = |link: &Link| link.rail >= first_preferred && link.is_up(now);
        let first = if self.links.iter().any(works) { first_preferred } else { 0 };
        while let Some(chunk) = self.outbox.peek() {
            let bytes = chunk.payload.len();
            let best = (self.links.iter().enumerate())
                .filter(|(_, link)| link.rail >= first && link.is_up(now))
                .min_by(|(_, a), (_, b)| a.cost(now, bytes).total_cmp(&b.cost(now, bytes)));
            let Some((index, link)) = best.filter(|(_, link)| link.has_room()) else { return };
            let rail = &mut common.rails[link.rail];
            rail.sent_bytes += bytes as u64;
            rail.resent_bytes += if chunk.resent { bytes as u64 } else { 0 };

            let kind = Kind::Chunk {
                message: chunk.id.message,
                length: chunk.message_length as u32,
                index: chunk.id.index as u32,
            };
            self.outbox.advance(chunk.id);
            self.emit(now, index, kind, chunk.payload, common);
            self.links[index].carry(now, chunk.id, bytes);
        }
    }

    fn emit(&mut self, now: Time, link: usize, kind: Kind, payload: Bytes, common: &mut Common) {
        let header = self.header(now, link, kind, common);
        if self.links[link].is_up(now) {
            self.owed = None;
            self.floor_told = self.floor_told.max(header.floor);
        }
        self.transmit(header, payload, common);
    }

    fn header(&mut self, now: Time, link: usize, kind: Kind, common: &Common) -> Header {
        Header {
            from: common.id,
            to: self.id,
            from_session: self.session,
            to_session: self.remote_session,
            link: link as u8,
            number: self.links[link].number(now, kind != Kind::Acknowledgement),
            floor: self.outbox.floor(),
            delivered: self.inbox.delivered,
            waiting: !self.outbox.is_empty(),
            seen: self.seen.clone(),
            kind,
        }
    }

    fn transmit(&self, header: Header, mut payload: Bytes, common: &mut Common) {
        if let Kind::Greeting(address) = &header.kind
            && let Some(rails) = &address.preferred
            && self.address.goes_beyond_tcp()
        {
            payload = postcard::to_stdvec(rails).expect("an address can be encoded").into();
        }
        let link = &self.links[usize::from(header.link)];
        let (_, to) = self.address.all_rails().nth(link.remote_rail).expect("it was paired");
        common.actions.push_back(Action::Transmit {
            link: LinkId { peer: self.id, index: header.link, rail: link.rail },
            to: to.clone(),
            packet: Packet { header, payload },
        });
    }

    /// When [`Self::flush`] next has something to do.
    pub fn deadline(&self, now: Time) -> Time {
        let active = self.is_active(now);
        let links = self.links.iter().flat_map(|link| {
            [
                link.silent_at(),
                link.redial_at.filter(|_| active),
                active.then(|| link.heartbeat_at(now, self.outbox.waiting_since())),
            ]
        });
        let others = [self.owed.as_ref().map(|owed| owed.due), self.outbox.expires_at()];
        links.chain(others).flatten().fold(self.forget_at, Time::min)
    }
}
