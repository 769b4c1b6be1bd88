//! Draws each row as a bar, beside its peer's if it has one.

use std::collections::BTreeSet;

use crate::Row;

const OURS: &str = "#0b7261";
const PEER: &str = "#a9b0b8";
const LONGEST_BAR: f64 = 420.0;

fn text(x: f64, y: usize, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.0}\" y=\"{y}\" {attributes}>{words}</text>\n")
}

fn bar(x: f64, y: usize, width: f64, colour: &str) -> String {
    format!("<rect x=\"{x}\" y=\"{y}\" width=\"{width:.1}\" height=\"13\" fill=\"{colour}\"/>\n")
}

/// An SVG document. Each row has a scale of its own, since rows differ a thousandfold.
pub fn plot(rows: &[Row]) -> String {
    // Among comparisons, a lone bar says nothing.
    let has_peers = rows.iter().any(|row| row.peer.is_some());
    let drawn: Vec<_> = rows.iter().filter(|row| row.peer.is_some() || !has_peers).collect();
    let mut body = text(16.0, 26, "font-size=\"15\" font-weight=\"bold\"", "Medians; shorter is better");
    body += &(bar(16.0, 38, 13.0, OURS) + &text(35.0, 49, "", "Forkling"));
    if has_peers {
        let peers =
            BTreeSet::from_iter(drawn.iter().filter_map(|row| Some(row.peer.as_ref()?.peer.as_str())));
        body += &(bar(120.0, 38, 13.0, PEER) + &text(139.0, 49, "", &Vec::from_iter(peers).join(", or ")));
    }
    let mut y = 70;
    for row in &drawn {
        body += &text(16.0, y + 19, "", &row.name);
        let mut bars = vec![(y, row.p50, OURS)];
        if let Some(peer) = &row.peer {
            bars.push((y + 15, peer.peer_p50, PEER));
            let ratio = format!("{:.1}×", peer.ratio);
            body += &text(744.0, y + 19, "text-anchor=\"end\" font-weight=\"bold\"", &ratio);
        }
        let largest = bars.iter().map(|(_, value, _)| *value).fold(f64::MIN_POSITIVE, f64::max);
        for (y, value, colour) in bars {
            let width = LONGEST_BAR * value / largest;
            body += &bar(170.0, y, width, colour);
            body += &text(176.0 + width, y + 11, "", &format!("{value:.1} {}", row.unit));
        }
        y += 40;
    }
    for setting in BTreeSet::from_iter(drawn.iter().map(|row| format!("{}, on {}", row.guest, row.host))) {
        y += 16;
        body += &text(16.0, y, "font-size=\"10\" fill=\"#555\"", &setting);
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"760\" height=\"{}\" font-family=\"sans-serif\" \
         font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n",
        y + 14
    )
}
