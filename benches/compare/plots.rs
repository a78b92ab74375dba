//! One figure for each case: bandwidth on the left, speed-up on the right.
//!
//! There is no background, and every colour is of middle lightness, so one file suits light and
//! dark pages.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::Result;
use crate::contenders::Contender;
use crate::placement::Placement;
use crate::summary::{Summary, size_label};

const SIZE: (u32, u32) = (960, 440);
const FONT: &str = "Inter, Segoe UI, Helvetica, Arial, sans-serif";
const INK: RGBColor = RGBColor(0x76, 0x80, 0x8c);
const ORANGE: RGBColor = RGBColor(0xee, 0x63, 0x1f);
const BLUE: RGBColor = RGBColor(0x3b, 0x82, 0xd9);
const TEAL: RGBColor = RGBColor(0x1f, 0xa3, 0x92);
const VIOLET: RGBColor = RGBColor(0x98, 0x6a, 0xdc);
const GOLD: RGBColor = RGBColor(0xb8, 0x9b, 0x2e);

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Line {
    label: String,
    color: RGBColor,
    is_bold: bool,
    is_dashed: bool,
    /// One for each size.
    values: Vec<f64>,
}

struct Panel {
    title: String,
    lines: Vec<Line>,
    range: Range<f64>,
    /// The one at zero is drawn more strongly.
    ticks: Vec<(f64, String)>,
}

/// `summaries` are those of one case, at least one.
pub fn draw(summaries: &[Summary]) -> Result<String> {
    let fullest = summaries.iter().max_by_key(|summary| summary.runs).expect("there is a summary");
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let title = style(19.0, INK, HPos::Left).font.style(FontStyle::Bold);
        canvas.draw_text(
            fullest.case.title,
            &TextStyle { font: title, ..style(19.0, INK, HPos::Left) },
            (8, 18),
        )?;
        let note = "Higher is better. Near cores share a cache, and far ones do not.";
        canvas.draw_text(note, &style(13.0, INK, HPos::Left), (SIZE.0 as i32 / 2 + 8, 19))?;
        let (left, right) = canvas.margin(44, 0, 0, 0).split_horizontally(SIZE.0 / 2);
        bandwidth(fullest).draw(&left, fullest.sizes)?;
        speedup(summaries).draw(&right, fullest.sizes)?;
        canvas.present()?;
    }
    Ok(svg.replace("<polyline ", "<polyline stroke-linejoin=\"round\" "))
}

fn bandwidth(summary: &Summary) -> Panel {
    let line = |(&contender, times): (&Contender, &Vec<f64>)| Line {
        label: match contender {
            Contender::Allhands if summary.time_us.contains_key(&Contender::AllhandsF16) => {
                "allhands f32"
            }
            _ => contender.label(),
        }
        .to_owned(),
        color: color(contender),
        is_bold: contender == Contender::Allhands,
        is_dashed: false,
        values: summary
            .sizes
            .iter()
            .zip(times)
            .map(|(&size, time)| size as f64 / time / 1e3)
            .collect(),
    };
    let lines: Vec<_> = summary.time_us.iter().map(line).collect();
    let most = extent(&lines).end;
    let mut steps = (-3..4).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power)));
    let step = steps.find(|step| most / step <= 6.0).unwrap_or(most);
    let ticks = (0..=(most / step).ceil() as u32).map(|tick| f64::from(tick) * step);
    Panel {
        title: format!("Algorithm bandwidth in GB/s, cores {}", summary.placement),
        lines,
        range: 0.0..(most / step).ceil() * step,
        ticks: ticks.map(|tick| (tick, (tick as f32).to_string())).collect(),
    }
}

/// The axis is logarithmic, so that a loss looks as large as a win by the same factor.
fn speedup(summaries: &[Summary]) -> Panel {
    let comparisons = &summaries[0].case.comparisons;
    let mut lines = Vec::new();
    for comparison in comparisons {
        for summary in summaries {
            let (subject, color) = match (comparisons.len(), comparison.ours, comparison.rivals[0])
            {
                (1, ours, _) => ("cores", color(ours)),
                (_, Contender::Allhands, rival) => (comparison.label, color(rival)),
                (_, ours, _) => (ours.label(), color(ours)),
            };
            let subject = subject.trim_start_matches("the best ").trim_start_matches("allhands ");
            lines.push(Line {
                label: format!(
                    "{subject} {}: mean {:.2}×",
                    summary.placement,
                    summary.mean(comparison)
                ),
                color,
                is_bold: true,
                is_dashed: summary.placement == Placement::Far && summaries.len() > 1,
                values: summary.duels(comparison).iter().map(|duel| duel.speedup.log2()).collect(),
            });
        }
    }
    let extent = extent(&lines);
    let (low, high) = ((extent.start - 0.2).min(-1.0), (extent.end + 0.2).max(1.0));
    let tick = |power: i32| (f64::from(power), format!("{}×", 2_f64.powi(power)));
    let rival = match &comparisons[..] {
        [only] => format!("{} at each size", only.label),
        [first, ..] if first.rivals == [Contender::Allhands] => {
            "f32, for the same bytes".to_owned()
        }
        _ => "each peer".to_owned(),
    };
    Panel {
        title: format!("Speed-up over {rival}"),
        lines,
        range: low..high,
        ticks: (low as i32..=high as i32).map(tick).collect(),
    }
}

impl Panel {
    fn draw(&self, canvas: &Canvas, sizes: &[usize]) -> Result<()> {
        canvas.draw_text(&self.title, &style(15.0, INK, HPos::Left), (8, 10))?;
        let places: Vec<_> = sizes.iter().map(|&size| (size as f64).log2()).collect();
        let across = places[0] - 0.5..places[places.len() - 1] + 0.5;
        let mut chart = (ChartBuilder::on(canvas).margin_top(36).margin_bottom(78))
            .margin_left(48)
            .margin_right(28)
            .build_cartesian_2d(across.clone(), self.range.clone())?;
        let (left, top) = canvas.get_base_pixel();

        for (tick, label) in &self.ticks {
            let ink = INK.mix(if *tick == 0.0 { 0.9 } else { 0.2 });
            chart.draw_series([PathElement::new(
                [(across.start, *tick), (across.end, *tick)],
                ink,
            )])?;
            let (x, y) = chart.backend_coord(&(across.start, *tick));
            canvas.draw_text(label, &style(13.0, INK, HPos::Right), (x - left - 8, y - top))?;
        }
        let is_labelled = |size: usize| size.is_power_of_two() && size.ilog2() % 6 == 3;
        for (&size, &place) in sizes.iter().zip(&places).filter(|(size, _)| is_labelled(**size)) {
            let ends = [(place, self.range.start), (place, self.range.end)];
            chart.draw_series([PathElement::new(ends, INK.mix(0.12))])?;
            let (x, y) = chart.backend_coord(&ends[0]);
            canvas.draw_text(
                &size_label(size),
                &style(13.0, INK, HPos::Center),
                (x - left, y - top + 16),
            )?;
        }
        // The first line is ours, and goes on top.
        for line in self.lines.iter().rev() {
            let points =
                places.iter().zip(&line.values).map(|(&x, &y)| chart.backend_coord(&(x, y)));
            let points: Vec<_> = points.map(|(x, y)| (x - left, y - top)).collect();
            line.draw(canvas, &points, &points)?;
        }
        self.legend(canvas)
    }

    fn legend(&self, canvas: &Canvas) -> Result<()> {
        let (width, height) = canvas.dim_in_pixel();
        let is_wordy = self.lines.iter().any(|line| line.label.len() > 14);
        let columns = if is_wordy { 2 } else { 3 };
        for (line, index) in self.lines.iter().zip(0..) {
            let x = 48 + index % columns * (width as i32 - 56) / columns;
            let y = height as i32 - 33 + index / columns * 21;
            line.draw(canvas, &[(x, y), (x + 26, y)], &[(x + 13, y)])?;
            canvas.draw_text(&line.label, &style(13.0, INK, HPos::Left), (x + 33, y))?;
        }
        Ok(())
    }
}

impl Line {
    fn draw(&self, canvas: &Canvas, path: &[(i32, i32)], dots: &[(i32, i32)]) -> Result<()> {
        let (width, radius) = if self.is_bold && !self.is_dashed { (3, 4) } else { (2, 2) };
        let stroke = self.color.stroke_width(width);
        if self.is_dashed {
            canvas.draw(&plotters::element::DashedPathElement::new(path.to_vec(), 5, 4, stroke))?;
        } else {
            canvas.draw(&PathElement::new(path, stroke))?;
        }
        dots.iter()
            .try_for_each(|&dot| Ok(canvas.draw(&Circle::new(dot, radius, self.color.filled()))?))
    }
}

fn color(contender: Contender) -> RGBColor {
    match contender {
        Contender::Allhands => ORANGE,
        Contender::OpenMpi4 | Contender::AllhandsF16 => BLUE,
        Contender::OpenMpi5 | Contender::AllhandsBf16 => TEAL,
        Contender::Mpich | Contender::Gloo => VIOLET,
        Contender::IntelMpi => GOLD,
    }
}

fn extent(lines: &[Line]) -> Range<f64> {
    let values = lines.iter().flat_map(|line| line.values.iter().copied());
    values.clone().fold(f64::MAX, f64::min)..values.fold(f64::MIN, f64::max)
}

fn style(pixels: f64, color: RGBColor, anchor: HPos) -> TextStyle<'static> {
    // plotters writes a font's size divided by this.
    (FONT, pixels * 1.24).into_font().color(&color).pos(Pos::new(anchor, VPos::Center))
}
