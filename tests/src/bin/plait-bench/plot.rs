//! The append rates as one picture: a panel for each size of record, on logarithmic axes.

use std::fmt::Write;

use parking_lot::Mutex;

type Panel = (&'static str, Vec<(&'static str, f64)>);

static PANELS: Mutex<Vec<Panel>> = Mutex::new(Vec::new());

const LABELS: f64 = 210.0;
const AXIS: f64 = 440.0;
const ROW: f64 = 20.0;

pub fn add_panel(size: &'static str, rates: Vec<(&'static str, f64)>) {
    PANELS.lock().push((size, rates));
}

fn brief(rate: f64) -> String {
    let (value, unit) = match rate {
        999_500.0.. => (rate / 1e6, "M"),
        999.5.. => (rate / 1e3, "k"),
        _ => (rate, ""),
    };
    format!("{}{unit}", if value < 10.0 { (value * 10.0).round() / 10.0 } else { value.round() })
}

/// None if no case has added a panel.
pub fn svg() -> Option<String> {
    let (mut body, mut top) = (String::new(), 0.0);
    for (size, rates) in PANELS.lock().iter_mut() {
        rates.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (low, high) = (rates.last()?.1.log10().floor(), rates[0].1.log10().floor() + 1.0);
        let x = |rate: f64| (LABELS + AXIS * (rate.log10() - low) / (high - low)).round();
        let (first, bottom) = (top + 2.0 * ROW, top + (2 + rates.len()) as f64 * ROW);
        let mut text = |x: f64, y: f64, style: &str, words: &str| {
            writeln!(body, r#"<text x="{x}" y="{y}" {style}>{words}</text>"#).unwrap();
        };
        text(
            10.0,
            first - 12.0,
            r#"font-weight="bold""#,
            &format!("Records of {size} a second, until synced"),
        );
        let mut marks = String::new();
        for tick in (low as i32..=high as i32).map(|power| 10_f64.powi(power)) {
            text(x(tick), bottom + 14.0, r##"text-anchor="middle" fill="#666""##, &brief(tick));
            writeln!(marks, r##"<path d="M{} {first}V{bottom}" stroke="#ddd"/>"##, x(tick))
                .unwrap();
        }
        for (row, (name, rate)) in rates.iter().enumerate() {
            let y = first + (row as f64 + 0.5) * ROW;
            let colour = if name.starts_with("plaitfs") { "#0b62c4" } else { "#777" };
            text(LABELS - 10.0, y + 4.0, r#"text-anchor="end""#, &name.replace('`', ""));
            text(x(*rate) + 9.0, y + 4.0, &format!(r#"fill="{colour}""#), &brief(*rate));
            writeln!(marks, r#"<circle cx="{}" cy="{y}" r="5" fill="{colour}"/>"#, x(*rate))
                .unwrap();
        }
        body += &marks;
        top = bottom + 1.5 * ROW;
    }
    let width = LABELS + AXIS + 60.0;
    (top > 0.0).then(|| {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {top}\" width=\"{width}\" \
             font-family=\"sans-serif\" font-size=\"12\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
        )
    })
}
