//! Results as Markdown, each beside its target.

use std::fmt;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    /// The target and verdict cells.
    fn judge(self, value: f64, unit: &str) -> String {
        let (words, limit, met) = match self {
            Target::None => return " | ".into(),
            Target::AtLeast(limit) => ("at least", limit, value >= limit),
            Target::AtMost(limit) => ("at most", limit, value <= limit),
        };
        format!("{words} {limit}{unit} | {}", if met { "met" } else { "**missed**" })
    }
}

pub struct Table(String);

impl Table {
    /// The rates of plaitfs, which comes first, and of its peers.
    pub fn rates(job: &str, unit: &str, rates: &[(&str, f64, Target)]) -> Table {
        let mut text = format!("{job}\n\n| Side | {unit} | plaitfs / side | Target | Verdict |\n");
        text += "|---|--:|--:|---|---|";
        for &(side, rate, target) in rates {
            let ratio = rates[0].1 / rate;
            text +=
                &format!("\n| {side} | {rate:.0} | {ratio:.2}x | {} |", target.judge(ratio, "x"));
        }
        Table(text)
    }

    /// Figures that stand alone: a name, a value, its unit and its target.
    pub fn figures(job: &str, figures: &[(impl fmt::Display, f64, &str, Target)]) -> Table {
        let head = format!("{job}\n\n| Figure | Value | Target | Verdict |\n|---|--:|---|---|");
        let mut text = head.trim_start().to_owned();
        for (name, value, unit, target) in figures {
            let digits = if value.abs() < 0.1 { 3 } else { 2 };
            text +=
                &format!("\n| {name} | {value:.digits$}{unit} | {} |", target.judge(*value, unit));
        }
        Table(text)
    }

    /// Rows whose cells are joined already. All columns but the first hold numbers.
    pub fn rows(job: &str, columns: &[&str], rows: impl Iterator<Item = String>) -> Table {
        let rule = "--:|".repeat(columns.len() - 1);
        let rows: String = rows.map(|row| format!("\n| {row} |")).collect();
        Table(format!("{job}\n\n| {} |\n|---|{rule}{rows}", columns.join(" | ")))
    }

    pub fn and(self, next: Table) -> Table {
        self.note(&next.0)
    }

    pub fn note(self, note: &str) -> Table {
        Table(format!("{}\n\n{note}", self.0))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
