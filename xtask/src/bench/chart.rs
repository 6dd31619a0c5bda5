//! `docs/benchmarks.svg`: a row for each op, and a dot for each shape's speed-up.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::{Record, Report};

const WIN: RGBColor = RGBColor(31, 119, 180);
const LOSS: RGBColor = RGBColor(214, 39, 40);

pub fn draw(report: &Report, path: &Path) -> Result<()> {
    let mut ops = report.classes(false);
    ops.reverse();
    let speedups = || ops.iter().flat_map(|op| &op.1).filter_map(|record| record.speedup());
    let (least, most) =
        (speedups().fold(0.8, f64::min) / 1.1, speedups().fold(2.0, f64::max) * 1.1);
    let ticks = vec![0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0];
    let ticks = ticks.into_iter().filter(|tick| (least..most).contains(tick)).collect();

    let canvas = SVGBackend::new(path, (860, 110 + 28 * ops.len() as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(format!("Speed-up over the fastest peer on {}", report.gpu), ("sans-serif", 20))
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(290)
        .build_cartesian_2d(
            (least..most).log_scale().with_key_points(ticks),
            -1..ops.len() as i32,
        )?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc("Peer's time over ours; a dot for each shape")
        .x_label_formatter(&|ratio| format!("{ratio}"))
        .y_labels(ops.len() + 2)
        .y_label_formatter(&|&row| ops.get(row as usize).map_or("".into(), |op| op.0.clone()))
        .draw()?;
    chart.draw_series([PathElement::new([(1.0, -1), (1.0, ops.len() as i32)], BLACK)])?;
    for (row, (_, records)) in (0..).zip(&ops) {
        chart.draw_series(records.iter().copied().filter_map(Record::speedup).map(|ratio| {
            Circle::new((ratio, row), 5, if ratio < 1.0 { LOSS } else { WIN }.mix(0.6).filled())
        }))?;
    }
    Ok(canvas.present()?)
}
