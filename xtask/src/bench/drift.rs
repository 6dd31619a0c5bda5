//! `docs/drift.svg`: a line for each way to store the state, in a panel for each kind of head and step.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use serde::Deserialize;

const STATES: [&str; 5] = ["f32", "f16", "bf16", "i8", "e4m3"];
const COLOURS: [RGBColor; 5] = [
    BLACK,
    RGBColor(31, 119, 180),
    RGBColor(44, 160, 44),
    RGBColor(255, 127, 14),
    RGBColor(214, 39, 40),
];

/// What `ferromamba drift` prints.
#[derive(Deserialize)]
pub struct Drift {
    runs: Vec<Curve>,
}

#[derive(Deserialize)]
struct Curve {
    memory: String,
    form: String,
    state: String,
    stochastic: bool,
    errors: Vec<(f64, f64)>,
}

pub fn draw(drift: &Drift, path: &Path) -> Result<()> {
    let canvas = SVGBackend::new(path, (860, 720)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let canvas =
        canvas.titled("Error of the outputs (dashed: stochastic rounding)", ("sans-serif", 20))?;
    let panels = drift.runs.chunk_by(|a, b| (&a.memory, &a.form) == (&b.memory, &b.form));
    for (area, runs) in canvas.split_evenly((2, 2)).iter().zip(panels) {
        let tokens = (64.0..16_384.0)
            .log_scale()
            .with_key_points(vec![64.0, 256.0, 1024.0, 4096.0, 16_384.0]);
        let mut chart = ChartBuilder::on(area)
            .caption(
                format!("{} step, {} memory", runs[0].form, runs[0].memory),
                ("sans-serif", 17),
            )
            .margin(20)
            .x_label_area_size(36)
            .y_label_area_size(44)
            .build_cartesian_2d(tokens, (1e-3..1.0).log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 14))
            .x_desc("Tokens")
            .x_label_formatter(&|tokens| format!("{tokens}"))
            .y_label_formatter(&|error| format!("{}%", 100.0 * error))
            .draw()?;
        for run in runs {
            let index = STATES.iter().position(|&state| state == run.state);
            let style = index.map_or(MAGENTA, |index| COLOURS[index]).stroke_width(2);
            if run.stochastic {
                chart.draw_series(DashedLineSeries::new(run.errors.clone(), 6, 5, style))?;
            } else {
                let line = chart.draw_series(LineSeries::new(run.errors.clone(), style))?;
                line.label(&run.state)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
            }
        }
        chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).draw()?;
    }
    Ok(canvas.present()?)
}
