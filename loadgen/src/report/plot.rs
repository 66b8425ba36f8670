//! The plots, as SVG.

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{
    Sample, Trial,
    series::{LEVELS, Series, number},
};
use crate::recorder::{STAGES, WHOLE_STAGES};

const WIDTH: u32 = 900;
const FONT: (&str, u32) = ("sans-serif", 16);
const LABEL_WIDTH: u32 = 330;
const ROW_HEIGHT: u32 = 30;
/// Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
    RGBColor(204, 121, 167),
    RGBColor(240, 228, 66),
    RGBColor(90, 90, 90),
];

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// One row of a bar chart: parts laid end to end, each with the index of its colour.
struct Bar {
    name: String,
    parts: Vec<(usize, f64)>,
    caption: String,
}

/// The plot that sums a run up: the rates, or the latencies where it has none.
pub fn headline(all: &[Series]) -> Result<String> {
    let first = self::all(all)?.into_iter().next();
    first.map_or_else(|| draw(ROW_HEIGHT, |_| Ok(())), |(_, svg)| Ok(svg))
}

/// Every plot that there is data for, with its title.
pub fn all(all: &[Series]) -> Result<Vec<(&'static str, String)>> {
    let mut plots = vec![
        ("Rate", rates(all)?),
        ("Latency percentiles", percentiles(all)?),
        ("Time by stage", stages(all)?),
        (
            "Rate over time",
            over_time(all, "launches a second", rate_points)?,
        ),
    ];
    let titles = [
        "Memory over time",
        "Descriptors over time",
        "Cgroups over time",
    ];
    for (title, (unit, level)) in titles.into_iter().zip(LEVELS) {
        let points =
            |samples: &[Sample]| samples.iter().map(|it| (it.seconds, level(it))).collect();
        plots.push((title, over_time(all, unit, points)?));
    }
    Ok(plots
        .into_iter()
        .filter_map(|(title, svg)| Some((title, svg?)))
        .collect())
}

fn rates(all: &[Series]) -> Result<Option<String>> {
    let bar = |series: &Series| {
        let (trial, rate) = (series.first(), series.figure(Trial::RATE)?.median);
        let ratio = series
            .against_crun(all)
            .map(|it| format!(" ({it:.1} x crun)"));
        let ours = ["server", "batch", "sortie-oci"]
            .iter()
            .any(|it| trial.via.ends_with(it));
        Some(Bar {
            name: trial.case.clone(),
            parts: vec![(if ours { 0 } else { 7 }, rate)],
            caption: number(rate) + &ratio.unwrap_or_default(),
        })
    };
    let unit = "launches a second, cleanup included (median of the rounds)";
    bars(&all.iter().filter_map(bar).collect::<Vec<_>>(), unit, &[])
}

fn stages(all: &[Series]) -> Result<Option<String>> {
    let names = &STAGES[WHOLE_STAGES..];
    let bar = |series: &Series| {
        let mean = |stage| Some(series.latency(stage, |it| it.mean_ms)?.median);
        let parts = names
            .iter()
            .enumerate()
            .filter_map(|(at, stage)| Some((at, mean(stage)?)));
        let parts: Vec<_> = parts.collect();
        let caption = number(parts.iter().map(|(_, ms)| ms).sum());
        let name = series.first().case.clone();
        (!parts.is_empty()).then_some(Bar {
            name,
            parts,
            caption,
        })
    };
    bars(
        &all.iter().filter_map(bar).collect::<Vec<_>>(),
        "mean ms",
        names,
    )
}

fn percentiles(all: &[Series]) -> Result<Option<String>> {
    let points = |series: &Series| {
        let nines = |at: f64| -(1.0 - at / 100.0).log10();
        let value = |at| Some(series.latency("total", |it| it.at(at))?.median);
        let shown = [0., 25., 50., 75., 90., 95., 99., 99.9, 99.99];
        shown
            .into_iter()
            .filter_map(|at| Some((nines(at), value(at)?)))
            .collect()
    };
    let label = |nines: &f64| match nines.fract() {
        0.0 => format!("{}", (1e4 - 1e4 * 0.1f64.powf(*nines)).round() / 100.0),
        _ => String::new(),
    };
    lines(all, points, ("percentile", "ms from due to result"), &label)
}

fn rate_points(samples: &[Sample]) -> Vec<(f64, f64)> {
    let rate = |pair: &[Sample]| {
        let launches = pair[1].launches.saturating_sub(pair[0].launches) as f64;
        (
            pair[1].seconds,
            launches / (pair[1].seconds - pair[0].seconds),
        )
    };
    samples.windows(2).map(rate).collect()
}

/// Shows each case's first round.
fn over_time(
    all: &[Series],
    unit: &str,
    points: impl Fn(&[Sample]) -> Vec<(f64, f64)>,
) -> Result<Option<String>> {
    let points = |series: &Series| points(&series.first().timeline);
    lines(all, points, ("seconds", unit), &|seconds| number(*seconds))
}

fn draw(height: u32, paint: impl FnOnce(&Canvas) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        canvas.fill(&WHITE)?;
        paint(&canvas)?;
        canvas.present()?;
    }
    Ok(svg)
}

fn colour(index: usize) -> RGBColor {
    COLOURS[index % COLOURS.len()]
}

fn label_style(side: HPos) -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(side, VPos::Center))
}

/// Draws names beside their colours, in `columns` columns.
fn legend(canvas: &Canvas, names: &[&str], columns: usize) -> Result<()> {
    for (index, name) in names.iter().enumerate() {
        let x = 70 + (index % columns) as i32 * (WIDTH as i32 - 70) / columns as i32;
        let y = 12 + (index / columns) as i32 * 20;
        canvas.draw(&Rectangle::new(
            [(x, y - 6), (x + 12, y + 6)],
            colour(index).filled(),
        ))?;
        canvas.draw_text(name, &label_style(HPos::Left), (x + 18, y))?;
    }
    Ok(())
}

fn legend_height(names: &[&str], columns: usize) -> u32 {
    names.len().div_ceil(columns) as u32 * 20 + 4
}

/// Rules out what no axis can hold, which only an edited file has.
fn is_plottable(value: f64) -> bool {
    (1e-9..1e15).contains(&value)
}

fn bars(bars: &[Bar], unit: &str, part_names: &[&str]) -> Result<Option<String>> {
    let length = |bar: &Bar| {
        bar.parts
            .iter()
            .map(|(_, value)| value.max(0.0))
            .sum::<f64>()
    };
    let longest = bars.iter().map(length).fold(0.0, f64::max);
    if !is_plottable(longest) {
        return Ok(None);
    }
    let height = bars.len() as u32 * ROW_HEIGHT + 70;
    let paint = |canvas: &Canvas| {
        let (upper, lower) = canvas.split_vertically(height);
        legend(&lower, part_names, 4)?;
        let mut chart = ChartBuilder::on(&upper)
            .margin(10)
            .margin_left(LABEL_WIDTH)
            .x_label_area_size(50)
            .build_cartesian_2d(0.0..longest * 1.35, bars.len() as f64..0.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh()
            .max_light_lines(0)
            .label_style(FONT)
            .x_desc(unit);
        mesh.x_label_formatter(&|value| number(*value)).draw()?;
        for (row, bar) in bars.iter().enumerate() {
            let (top, mut from) = (row as f64, 0.0);
            for &(index, value) in &bar.parts {
                let corners = [(from, top + 0.15), (from + value.max(0.0), top + 0.85)];
                chart.draw_series([Rectangle::new(corners, colour(index).filled())])?;
                from = corners[1].0;
            }
            let ((left, y), (right, _)) = [0.0, from]
                .map(|x| chart.backend_coord(&(x, top + 0.5)))
                .into();
            canvas.draw_text(&bar.name, &label_style(HPos::Right), (left - 8, y))?;
            canvas.draw_text(&bar.caption, &label_style(HPos::Left), (right + 6, y))?;
        }
        Ok(())
    };
    draw(height + legend_height(part_names, 4), paint).map(Some)
}

fn lines(
    all: &[Series],
    points: impl Fn(&Series) -> Vec<(f64, f64)>,
    (x_unit, y_unit): (&str, &str),
    x_label: &dyn Fn(&f64) -> String,
) -> Result<Option<String>> {
    const HEIGHT: u32 = 340;
    let finite = |series| {
        let mut points = points(series);
        points.retain(|(x, y)| x.is_finite() && y.is_finite());
        points
    };
    let lines: Vec<_> = all.iter().map(finite).collect();
    let furthest = |(right, top): (f64, f64), (x, y): &(f64, f64)| (right.max(*x), top.max(*y));
    let (right, top) = lines.iter().flatten().fold((0.0, 0.0), furthest);
    if !is_plottable(right) || !is_plottable(top) || lines.iter().all(|line| line.len() < 2) {
        return Ok(None);
    }
    let names: Vec<_> = all
        .iter()
        .map(|series| series.first().case.as_str())
        .collect();
    let paint = |canvas: &Canvas| {
        let (upper, lower) = canvas.split_vertically(HEIGHT);
        legend(&lower, &names, 2)?;
        let mut chart = ChartBuilder::on(&upper)
            .margin(15)
            .margin_right(30)
            .x_label_area_size(45)
            .y_label_area_size(75)
            .build_cartesian_2d(0.0..right * 1.001, 0.0..top * 1.05)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0)
            .label_style(FONT)
            .x_desc(x_unit)
            .y_desc(y_unit);
        mesh.x_label_formatter(x_label)
            .y_label_formatter(&|value| number(*value))
            .draw()?;
        for (index, line) in lines.iter().enumerate() {
            let style = colour(index).stroke_width(2);
            chart.draw_series(LineSeries::new(line.iter().copied(), style))?;
        }
        Ok(())
    };
    draw(HEIGHT + legend_height(&names, 2), paint).map(Some)
}
