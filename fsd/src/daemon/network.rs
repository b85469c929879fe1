//! Carries the protocol's messages over the fabric, and reads a peer's card when it is first needed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use plaitfs::cli::invalid;
use plaitfs::survey::{self, Health};
use plaitfs_config::Config;
use plaitfs_engine::backing::{Backing, Card};
use plaitfs_engine::protocol::{Message, WIRE_VERSION};
use plaitfs_engine::{RankId, Result};
use plaitfs_fabric::{Address, Error, Fabric, Options, PeerId, Request, Stats};

/// A rank that never talks to others, such as `plait gc` on an idle backing, has no address.
pub type RankCard = Card<Option<Address>>;

/// Messages that wait for one card. The protocol repeats those that are dropped.
const MAX_WAITING: usize = 1024;
/// After failing to reach a rank by its card, how long until that is tried again.
const CARD_PAUSE: Duration = Duration::from_millis(500);
/// How many cards a rank reads at once, to check its settings or to learn why peers are silent.
const CARDS_CHECKED: usize = 16;

#[derive(Clone)]
pub struct Network {
    fabric: Fabric,
    backing: Arc<Backing>,
    waiting: Rc<RefCell<HashMap<RankId, Vec<Message>>>>,
    /// Why the last peer that had a card could not be used.
    refusal: Rc<RefCell<Option<String>>>,
    /// The peers that answer on no rail, and at how many looks in a row.
    silent: Rc<RefCell<HashMap<RankId, u64>>>,
}

impl Network {
    pub fn open(me: RankId, backing: Arc<Backing>, config: &Config) -> Result<Self> {
        let plaitfs_config::Fabric { provider, rails, ports } = config.fabric.clone();
        let options = Options { id: PeerId(me.0), key: backing.key()?, provider, rails, ports };
        let fabric = Fabric::open(options).map_err(invalid)?;
        if let Some(reason) = fabric.stats().fallback {
            tracing::info!("falling back on a slower provider: {reason}");
        }
        let (waiting, refusal, silent) = Default::default();
        let network = Self { fabric, backing, waiting, refusal, silent };
        network.check_settings()?;
        Ok(network)
    }

    /// Refuses to join live ranks that this one could never talk to.
    fn check_settings(&self) -> Result<()> {
        let ranks = survey::ranks(&self.backing)?.into_iter().take(CARDS_CHECKED);
        for entry in survey::examine(&self.backing, ranks, self.backing.clock()?)?
            .iter()
            .filter(|entry| entry.state == Health::Live)
        {
            let Some((RankCard { address: Some(address), .. }, _)) =
                survey::card(&self.backing, entry.rank)?
            else {
                continue;
            };
            if let Err(error @ Error::OtherProvider { .. }) =
                self.fabric.insert(PeerId(entry.rank.0), address)
            {
                return Err(invalid(format!("on {}, {error}", entry.host)));
            }
        }
        Ok(())
    }

    pub fn address(&self) -> Address {
        self.fabric.address()
    }

    pub fn stats(&self) -> Stats {
        self.fabric.stats()
    }

    pub fn refusal(&self) -> Option<String> {
        self.refusal.borrow().clone()
    }

    pub fn introduce(&self, card: RankCard) -> bool {
        let Some(address) = card.address else { return false };
        let cause = match card.wire {
            WIRE_VERSION => match self.fabric.insert(PeerId(card.rank.0), address) {
                Ok(()) => return true,
                Err(error) => error.to_string(),
            },
            other => format!(
                "a rank speaks version {other} of the wire, and this one {WIRE_VERSION}; they take turns \
                 through the backing, slowly, and a read does not wait for the other's records"
            ),
        };
        refuse(&self.refusal, format!("on {}, {cause}", card.host));
        false
    }

    /// Reports a rank that the backing shows as live, and that no rail has reached since the last call.
    pub fn look_for_silence(&self) {
        let (peers, mut silent) = (self.fabric.stats().peers, self.silent.borrow_mut());
        let ranks =
            peers.iter().filter(|it| !it.rails_up.contains(&true)).map(|it| RankId(it.id.0));
        *silent =
            ranks.map(|rank| (rank, silent.get(&rank).map_or(1, |looks| looks + 1))).collect();
        let new = silent.iter().filter(|(_, looks)| **looks == 2).map(|(rank, _)| *rank);
        let new: Vec<_> = new.take(CARDS_CHECKED).collect();
        if new.is_empty() {
            return;
        }
        let (backing, refusal) = (self.backing.clone(), self.refusal.clone());
        let examine = move || {
            let entries = survey::examine(&backing, new, backing.clock().ok()?).ok()?;
            let entry = entries.into_iter().find(|entry| entry.state == Health::Live)?;
            let card: RankCard = backing.read_card(entry.rank).ok()?;
            Some(format!(
                "no rail reaches rank {:.8} on {} at {}, so merges go slowly through the backing; \
                 unless it is suspended or has just died, check the firewall, fabric.ports and fabric.rails",
                entry.rank, entry.host, card.address?
            ))
        };
        tokio::task::spawn_local(async move {
            if let Ok(Some(message)) = tokio::task::spawn_blocking(examine).await {
                refuse(&refusal, message);
            }
        });
    }

    /// Forgets the ranks that `keep` refuses. Their cards are read again if they are needed after all.
    pub fn retain(&self, keep: impl Fn(RankId) -> bool) {
        let gone = self.fabric.peers().into_iter().filter(|(peer, _)| !keep(RankId(peer.0)));
        gone.for_each(|(peer, _)| self.fabric.remove(peer));
    }

    pub fn send(&self, to: RankId, message: &Message) {
        if let Some(waiting) = self
            .waiting
            .borrow_mut()
            .get_mut(&to)
            .filter(|_| self.fabric.lookup(PeerId(to.0)).is_none())
        {
            waiting.extend((waiting.len() < MAX_WAITING).then(|| message.clone()));
            return;
        }
        match self.transmit(to, message.clone()).test() {
            Some(Err(Error::UnknownPeer(_))) => self.wait_for_card(to, vec![message.clone()]),
            Some(Err(error)) => tracing::debug!("{error}"),
            _ => {}
        }
    }

    fn transmit(&self, to: RankId, mut message: Message) -> Request<()> {
        let bulk = message.bulk().map(std::mem::take).unwrap_or_default();
        self.fabric.send_with(PeerId(to.0), &message, bulk)
    }

    fn wait_for_card(&self, rank: RankId, messages: Vec<Message>) {
        if self.waiting.borrow_mut().insert(rank, messages).is_none() {
            tokio::task::spawn_local(self.clone().meet(rank));
        }
    }

    async fn meet(self, rank: RankId) {
        let backing = self.backing.clone();
        let card = tokio::task::spawn_blocking(move || backing.read_card(rank)).await;
        if !card.is_ok_and(|card| card.is_ok_and(|card| self.introduce(card))) {
            tokio::time::sleep(CARD_PAUSE).await;
        }
        for message in self.waiting.borrow_mut().remove(&rank).unwrap_or_default() {
            self.transmit(rank, message);
        }
    }

    pub async fn receive(&self) -> (RankId, Message) {
        loop {
            match self.fabric.receive_with::<Message>().await {
                Ok((peer, mut message, bulk)) => {
                    message.bulk().into_iter().zip([bulk]).for_each(|(place, bulk)| *place = bulk);
                    return (RankId(peer.0), message);
                }
                // Its card says whether it runs another release.
                Err(Error::Decode { peer, cause }) => {
                    tracing::debug!("cannot decode a message from {peer}: {cause}");
                    self.wait_for_card(RankId(peer.0), Vec::new());
                }
                Err(error) => {
                    tracing::error!("{error}; merging goes on through the backing alone");
                    return std::future::pending().await;
                }
            }
        }
    }
}

fn refuse(last: &RefCell<Option<String>>, message: String) {
    if last.replace(Some(message.clone())).as_ref() != Some(&message) {
        tracing::warn!("{message}");
    }
}
