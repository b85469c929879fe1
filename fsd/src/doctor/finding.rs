//! One result of `plait doctor`.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    topic: String,
    text: String,
    verdict: Verdict,
}

/// All but `Ok` carry their fix.
#[derive(Debug, Serialize, Deserialize)]
enum Verdict {
    Ok,
    /// A mount would work, but slowly or at some risk.
    Warn(String),
    Fail(String),
}

impl Finding {
    pub fn ok(topic: &str, text: impl Display) -> Self {
        Self { topic: topic.into(), text: text.to_string(), verdict: Verdict::Ok }
    }

    pub fn warn(topic: &str, text: impl Display, fix: impl Display) -> Self {
        Self { verdict: Verdict::Warn(fix.to_string()), ..Self::ok(topic, text) }
    }

    pub fn fail(topic: &str, text: impl Display, fix: impl Display) -> Self {
        Self { verdict: Verdict::Fail(fix.to_string()), ..Self::ok(topic, text) }
    }

    /// An error of ours says what to do after a semicolon. `fix` is for one that does not.
    pub fn refusal(topic: &str, error: impl Display, fix: &str) -> Self {
        let error = error.to_string();
        let (text, fix) = error.split_once("; ").unwrap_or((&error, fix));
        Self::fail(topic, text, fix)
    }

    pub fn is_failure(&self) -> bool {
        matches!(self.verdict, Verdict::Fail(_))
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mark, fix) = match &self.verdict {
            Verdict::Ok => ("ok", None),
            Verdict::Warn(fix) => ("WARN", Some(fix)),
            Verdict::Fail(fix) => ("FAIL", Some(fix)),
        };
        let plain = |text: &str| text.trim().replace(char::is_control, " ");
        writeln!(f, "{mark:<4}  {:<10}  {}", self.topic, plain(&self.text))?;
        fix.map_or(Ok(()), |fix| writeln!(f, "{:>16}  {}", "fix:", plain(fix)))
    }
}
