//! The handles that every role of a rank is given. Each keeps its state to itself.

use std::rc::Rc;
use std::sync::Arc;

use crate::RankId;
use crate::journal::Journal;
use crate::operations::Operations;
use crate::peers::Peers;
use crate::report::Report;
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::stage::Stage;

pub struct Env {
    pub me: RankId,
    pub settings: Settings,
    pub journal: Arc<Journal>,
    pub runtime: Runtime,
    pub report: Report,
    pub disk: Operations,
    pub stage: Rc<Stage>,
    pub peers: Rc<Peers>,
}
