//! A run's report as one HTML page, with no script and nothing to fetch.

use plotters::prelude::*;

use super::report::{Sample, Summary};

const SIZE: (u32, u32) = (960, 230);
/// These stay apart for readers with any common kind of colour blindness.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const STYLE: &str = "body{font:16px/1.5 system-ui,sans-serif;color:#1b1f24;background:#fff;max-width:960px;margin:2em auto;padding:0 1em}\
h2{font-size:1.1em;margin:1.6em 0 0}th{text-align:left;padding:.15em 2em .15em 0;font-weight:600;vertical-align:top}\
svg{width:100%;height:auto}pre{overflow-x:auto;background:#fdf0ec;padding:1em}p{margin:.2em 0}\
i{display:inline-block;width:1.4em;height:3px;margin-right:.4em;vertical-align:middle}span{margin-right:1.5em;white-space:nowrap}\
h1{font-size:1.1em;font-weight:400;color:#57606a}th{white-space:nowrap}td{overflow-wrap:anywhere}\
.verdict{border-left:6px solid;border-radius:4px;padding:.9em 1.2em;margin:0 0 1.6em;overflow-wrap:anywhere}\
.held{border-color:#00794f;background:#ecf8f2}.broken{border-color:#b93800;background:#fdf0ec}\
.verdict h2{font-size:1.5em;margin:0}dl,dd{margin:0}dt{font-weight:600;margin-top:.7em}";

type Line = (&'static str, fn(&Sample) -> f64);

const CHARTS: [(&str, &[Line]); 4] = [
    (
        "Healthy service allocations, in percent",
        &[
            ("all services", |sample| sample.availability * 100.0),
            ("the worst one", |sample| sample.lowest_availability * 100.0),
        ],
    ),
    (
        "Nodes",
        &[
            ("draining", |sample| sample.draining),
            ("died since the last point", |sample| sample.died),
            ("disconnected", |sample| sample.disconnected),
            ("held by the brake", |sample| sample.braked),
        ],
    ),
    (
        "Allocations since the last point",
        &[("started", |sample| sample.started), ("stopped by a drain", |sample| sample.moved)],
    ),
    ("Passes of the actors since the last point", &[("all actors", |sample| sample.passes)]),
];

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn chart(samples: &[Sample], lines: &[Line]) -> anyhow::Result<String> {
    let most = |value: fn(&Sample) -> f64| samples.iter().map(value).fold(0.0, f64::max);
    let top = lines.iter().map(|(_, value)| most(*value)).fold(4.0, f64::max);
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(12).x_label_area_size(38).y_label_area_size(52);
        let mut chart =
            builder.build_cartesian_2d(0.0..most(|sample| sample.minute).max(0.01), 0.0..top * 1.04)?;
        let whole = |value: &f64| format!("{value:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("minutes of churn").y_labels(5).y_label_formatter(&whole).label_style(("sans-serif", 15));
        mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.08)).draw()?;
        for ((_, value), colour) in lines.iter().zip(COLOURS) {
            chart.draw_series(LineSeries::new(
                samples.iter().map(|sample| (sample.minute, value(sample))),
                colour.stroke_width(2),
            ))?;
        }
        area.present()?;
    }
    Ok(svg)
}

fn verdict(summary: &Summary<'_>) -> String {
    let [(_, headline), details @ ..] = summary.verdict.rows(summary.failure);
    let class = if summary.verdict.promises_held { "held" } else { "broken" };
    let details =
        details.map(|(label, text)| format!("<dt>{label}</dt><dd>{}</dd>\n", escaped(&text))).concat();
    format!(
        "<section class=\"verdict {class}\">\n<h2>{}</h2>\n<dl>\n{details}</dl>\n</section>\n",
        escaped(&headline)
    )
}

pub fn page(title: &str, summary: &Summary<'_>) -> anyhow::Result<String> {
    let title = escaped(title);
    let mut html = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>unmoor run: {title}</title>\n<style>{STYLE}</style>\n<h1>unmoor run: {title}</h1>\n"
    );
    html += &verdict(summary);
    html.extend(summary.failure_text().map(|text| format!("<pre>{}</pre>\n", escaped(&text))));
    let rows: String = summary
        .rows
        .iter()
        .map(|(label, value)| format!("<tr><th>{label}</th><td>{}</td></tr>\n", escaped(value)))
        .collect();
    html += &format!("<table>\n{rows}</table>\n");
    if summary.samples.is_empty() {
        return Ok(html + "</html>\n");
    }
    for (heading, lines) in CHARTS {
        let key = |((label, _), RGBColor(r, g, b)): (&Line, RGBColor)| {
            format!("<span><i style=\"background:rgb({r},{g},{b})\"></i>{label}</span> ")
        };
        let legend: String = lines.iter().zip(COLOURS).map(key).collect();
        html += &format!("<h2>{heading}</h2>\n<p>{legend}</p>\n{}", chart(summary.samples, lines)?);
    }
    Ok(html + "</html>\n")
}
