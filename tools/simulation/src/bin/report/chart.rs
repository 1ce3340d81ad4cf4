//! Line charts as SVG.

use std::fmt::Write;
use std::ops::Range;

pub struct Chart<'a> {
    pub title: &'a str,
    /// The milliseconds that are shown, and those that are shaded.
    pub shown: Range<u64>,
    pub shaded: Range<u64>,
    /// The largest count a second that is shown.
    pub top: u64,
}

/// The name, the colour, and the millisecond of each thing that is counted.
pub type Series<'a> = (&'a str, &'a str, &'a [u64]);

const BINS: u64 = 100;

impl Chart<'_> {
    pub fn draw(&self, series: &[Series<'_>]) -> Result<String, std::fmt::Error> {
        let Self {
            title,
            shown,
            shaded,
            top,
        } = self;
        let bin = (shown.end - shown.start) / BINS;
        let x = |millis: u64| 60 + (millis - shown.start) * 600 / (shown.end - shown.start);
        let y = |count: u64| 290 - count.min(*top) * 250 / top;
        let (left, width) = (x(shaded.start), x(shaded.end) - x(shaded.start));
        let mut svg = format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 330" font-family="sans-serif" font-size="13">
<rect width="860" height="330" fill="white"/>
<rect x="{left}" y="40" width="{width}" height="250" fill="#f4f4f4"/>
<text x="60" y="24">{title}</text>
"##
        );
        for count in (0..=*top).step_by(if *top < 1_000 { 50 } else { 1_000 }) {
            let y = y(count);
            writeln!(svg, r##"<path d="M60 {y}H660" stroke="#ddd"/>"##)?;
            writeln!(
                svg,
                r#"<text x="54" y="{y}" dy="4" text-anchor="end">{count}</text>"#
            )?;
        }
        for millis in (shown.start..=shown.end).step_by(10 * bin as usize) {
            let (x, second) = (x(millis), millis / 1_000);
            writeln!(
                svg,
                r#"<text x="{x}" y="310" text-anchor="middle">{second} s</text>"#
            )?;
        }
        for (row, (name, colour, times)) in series.iter().enumerate() {
            let point = |start: u64| {
                let count = times
                    .iter()
                    .filter(|time| (start..start + bin).contains(time))
                    .count();
                format!("{},{} ", x(start + bin / 2), y(count as u64 * 1_000 / bin))
            };
            let points: String = shown.clone().step_by(bin as usize).map(point).collect();
            let y = 60 + row * 20;
            writeln!(
                svg,
                r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#
            )?;
            writeln!(
                svg,
                r#"<text x="672" y="{y}" fill="{colour}">{name}</text>"#
            )?;
        }
        Ok(svg + "</svg>\n")
    }
}
