//! Results as one page that needs no other file, no script and no network.

use anyhow::Result;

use super::{
    Results, plot,
    series::{self, Table},
    text,
};

const STYLE: &str = "body{font:15px/1.4 system-ui,sans-serif;max-width:62em;margin:2em auto;\
padding:0 1em;color:#222;background:#fff}table{border-collapse:collapse;margin:1em 0}\
td,th{padding:.2em .7em;text-align:right;border-bottom:1px solid #ddd}\
td:first-child,th:first-child{text-align:left}svg{max-width:100%;height:auto}\
pre{background:#fee;padding:1em;white-space:pre-wrap}";

fn element(name: &str, text: &str) -> String {
    let text = text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    format!("<{name}>{text}</{name}>")
}

fn table(table: &Table) -> String {
    let rows = table.iter().enumerate().map(|(index, row)| {
        let kind = if index == 0 { "th" } else { "td" };
        let cells: String = row.iter().map(|cell| element(kind, cell)).collect();
        format!("<tr>{cells}</tr>\n")
    });
    format!("<table>\n{}</table>", rows.collect::<String>())
}

pub fn page(results: &Results) -> Result<String> {
    let all = series::of(results);
    let mut parts = vec![
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">".into(),
        element("title", &format!("loadgen, {}", results.started)),
        format!("<style>{STYLE}</style>"),
        element("h1", &text::verdict(results)),
        element(
            "p",
            &format!("{}. {}.", results.started, text::describe(&results.host)),
        ),
    ];
    let versions = results
        .versions
        .iter()
        .map(|(name, version)| format!("{name}: {version}"));
    parts.push(element("p", &versions.collect::<Vec<_>>().join("; ")));
    parts.extend(
        results
            .commands
            .iter()
            .map(|it| format!("<p>{}</p>", element("code", it))),
    );
    let problems = text::problems(results);
    parts.extend((!problems.is_empty()).then(|| element("pre", &problems.join("\n"))));
    let side_by_side = series::side_by_side(&all);
    parts.extend((side_by_side.len() > 1).then(|| table(&side_by_side)));
    for (title, svg) in plot::all(&all)? {
        parts.extend([element("h2", title), svg]);
    }
    for series in &all {
        parts.push(element("h2", &series.name));
        parts.extend(series.tables().iter().map(table));
    }
    Ok(parts.join("\n") + "\n</html>\n")
}
