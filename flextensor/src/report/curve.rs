//! Predicted time against budget, as a picture.

use super::Forecast;
use serde::Serialize;

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 360.0;
/// The edges of the plot.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 612.0;
const TOP: f64 = 48.0;
const BOTTOM: f64 = 304.0;

/// Forecasts from the smallest budget that works to the one that holds every weight.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Curve {
    /// In order of budget.
    pub points: Vec<Forecast>,
    /// The forecast for the budget in force.
    pub current: Option<Forecast>,
}

/// An axis from zero, with round ticks.
struct Axis {
    step: f64,
    ticks: u32,
}

impl Axis {
    fn covering(values: impl Iterator<Item = f64>) -> Self {
        let most = values.fold(1e-6, f64::max);
        let power = 10_f64.powf((most / 7.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|digit| digit * power)
            .into_iter()
            .find(|step| most / step <= 7.0)
            .unwrap_or(10.0 * power);
        Self { step, ticks: (most / step).ceil() as u32 }
    }

    fn share(&self, value: f64) -> f64 {
        (value / (self.step * f64::from(self.ticks))).min(1.0)
    }

    fn labels(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        (0..=self.ticks)
            .map(|tick| f64::from(tick) * self.step)
            .map(move |value| (value, format!("{value:.decimals$}")))
    }
}

impl Curve {
    /// A standalone SVG.
    pub fn to_svg(&self) -> String {
        let is_large = self.points.iter().any(|point| point.budget_bytes >= 1 << 30);
        let (unit, unit_bytes) = if is_large { ("GiB", f64::from(1 << 30)) } else { ("MiB", f64::from(1 << 20)) };
        let budget = |point: &Forecast| point.budget_bytes as f64 / unit_bytes;
        let across = Axis::covering(self.points.iter().map(budget));
        let up = Axis::covering(self.points.iter().map(|point| point.pass_seconds * 1e3));
        let x = |budget: f64| LEFT + across.share(budget) * (RIGHT - LEFT);
        let y = |milliseconds: f64| BOTTOM - up.share(milliseconds) * (BOTTOM - TOP);
        let text = |x: f64, y: f64, anchor: &str, text: &str| {
            format!(r##"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="#333">{text}</text>"##)
        };
        let level = |y: f64, style: &str| format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}" {style}/>"#);

        let mut parts = vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" font-size="13">"#
            ),
            format!(r#"<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#),
            text(LEFT, TOP - 20.0, "start", "Predicted time of a pass, ms"),
            text((LEFT + RIGHT) / 2.0, BOTTOM + 42.0, "middle", &format!("Budget, {unit}")),
        ];
        for (value, label) in up.labels() {
            parts.extend([level(y(value), r##"stroke="#e4e4e4""##), text(LEFT - 8.0, y(value) + 4.0, "end", &label)]);
        }
        parts.extend(across.labels().map(|(value, label)| text(x(value), BOTTOM + 20.0, "middle", &label)));
        if let Some(last) = self.points.last() {
            let floor = y(last.compute_seconds * 1e3);
            parts.push(level(floor, r##"stroke="#777" stroke-dasharray="5 4""##));
            parts.push(text(
                LEFT + 6.0,
                floor + if floor > BOTTOM - 20.0 { -6.0 } else { 16.0 },
                "start",
                "all resident",
            ));
        }
        let line =
            self.points.iter().map(|point| format!("{:.1},{:.1}", x(budget(point)), y(point.pass_seconds * 1e3)));
        let line = line.collect::<Vec<_>>().join(" ");
        parts.push(format!(r##"<polyline points="{line}" fill="none" stroke="#1f6fb2" stroke-width="2.5"/>"##));
        if let Some(current) = &self.current {
            let (x, y) = (x(budget(current)), y(current.pass_seconds * 1e3));
            let (offset, anchor) = if x > RIGHT - 150.0 { (-8.0, "end") } else { (8.0, "start") };
            parts.push(format!(r##"<circle cx="{x:.1}" cy="{y:.1}" r="5" fill="#d1495b"/>"##));
            parts.push(text(
                x + offset,
                y - 10.0,
                anchor,
                &format!("this budget: {:.1} ms", current.pass_seconds * 1e3),
            ));
        }
        parts.join("\n") + "\n</svg>\n"
    }
}
