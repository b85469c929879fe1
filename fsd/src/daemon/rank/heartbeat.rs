//! Shows that a rank is live, and keeps its state from being purged.
//!
//! It has a thread of its own, so a backing that hangs holds up that thread alone. The same thread removes
//! the card in the end, so that no late beat can put it back.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plaitfs::survey::HEARTBEAT;
use plaitfs_engine::backing::{Backing, Freshener};
use plaitfs_engine::catalog::Catalog;
use plaitfs_engine::format::layout::Name;
use plaitfs_engine::{Calendar, Context, Error, Result};
use rustix::io::Errno;
use tokio::sync::oneshot;

use crate::network::RankCard;

/// Early, so that a backing that has only short jobs stays fresh too.
const FIRST_BEAT: Duration = Duration::from_secs(2);
/// A beat that takes longer is said to hang.
const SLOW: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Pulse {
    /// When the beat that is under way began.
    began: Option<Instant>,
    last_error: Option<Error>,
}

pub struct Heartbeat {
    pulse: Arc<Mutex<Pulse>>,
    endings: mpsc::Sender<oneshot::Sender<Result<()>>>,
}

struct Beater {
    backing: Arc<Backing>,
    card: RankCard,
    calendar: Arc<Calendar>,
    catalog: Option<Catalog>,
    freshener: Freshener,
    pulse: Arc<Mutex<Pulse>>,
}

impl Heartbeat {
    /// Writes the card, and beats until [`Heartbeat::end`].
    pub fn start(
        backing: Arc<Backing>,
        card: RankCard,
        catalog: Option<Catalog>,
        calendar: Arc<Calendar>,
    ) -> Result<Self> {
        backing.write_card(&card)?;
        // If this fails, a beat does it.
        let _ = calendar.calibrate(|| backing.touch(&Name::card(card.rank)));
        let (pulse, (endings, ending)) = (Arc::<Mutex<Pulse>>::default(), mpsc::channel());
        let heartbeat = Self { pulse: pulse.clone(), endings };
        let mut beater = Beater {
            backing,
            freshener: Freshener::new(card.rank),
            card,
            calendar,
            catalog,
            pulse,
        };
        let run = move || {
            let mut pause = FIRST_BEAT;
            loop {
                match ending.recv_timeout(std::mem::replace(&mut pause, HEARTBEAT)) {
                    Err(RecvTimeoutError::Timeout) => beater.beat(),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Ok(reply) => return drop(reply.send(beater.remove_card())),
                }
            }
        };
        let thread = std::thread::Builder::new().name("heartbeat".into()).spawn(run);
        thread.map(|_| heartbeat).context(|| "cannot start the heartbeat")
    }

    pub fn trouble(&self) -> Option<String> {
        let pulse = self.pulse.lock();
        match pulse.began.map(|began| began.elapsed()).filter(|taken| *taken > SLOW) {
            Some(taken) => {
                Some(format!("the heartbeat has waited {} s for the backing", taken.as_secs()))
            }
            None => pulse.last_error.as_ref().map(Error::to_string),
        }
    }

    /// Stops beating, and removes the card.
    pub async fn end(&self) -> Result<()> {
        let (reply, removed) = oneshot::channel();
        let _ = self.endings.send(reply);
        removed.await.map_err(|_| Error::new(Errno::SHUTDOWN, "the heartbeat has ended already"))?
    }
}

impl Beater {
    fn beat(&mut self) {
        self.pulse.lock().began = Some(Instant::now());
        let last_error = self.tend().context(|| "the heartbeat failed").err();
        *self.pulse.lock() = Pulse { began: None, last_error };
    }

    fn tend(&mut self) -> Result<()> {
        let (backing, card) = (&self.backing, Name::card(self.card.rank));
        let show = || match self.calendar.calibrate(|| backing.touch(&card)) {
            // Writing a card that is there after all does no harm.
            Err(error) if error.is_missing() => {
                backing.write_card(&self.card).and_then(|()| backing.modified(&card))
            }
            now => now,
        };
        // The card comes first, but may need its directory back.
        let shown = show();
        let mended = backing.mend().map(|purge| purge.inspect(|purge| tracing::warn!("{purge}")));
        let now = shown.or_else(|_| show())?;
        let joined = self.catalog.iter().flat_map(Catalog::joined_files).collect();
        mended.and(self.freshener.freshen(backing, now, joined))
    }

    fn remove_card(self) -> Result<()> {
        self.backing.remove_entry(&Name::card(self.card.rank)).map(drop)
    }
}
