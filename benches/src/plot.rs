//! Draws the rows that have a peer as pairs of bars.

use std::collections::BTreeSet;

use crate::Row;

const OURS: &str = "#0b7261";
const PEER: &str = "#a9b0b8";
const LONGEST_BAR: f64 = 440.0;

fn text(x: f64, y: usize, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.0}\" y=\"{y}\" {attributes}>{words}</text>\n")
}

fn bar(x: f64, y: usize, width: f64, colour: &str) -> String {
    format!("<rect x=\"{x}\" y=\"{y}\" width=\"{width:.1}\" height=\"13\" fill=\"{colour}\"/>\n")
}

/// An SVG document. Each pair has a scale of its own, since rows differ a thousandfold.
pub fn plot(rows: &[Row]) -> String {
    let compared: Vec<_> = rows.iter().filter_map(|row| Some((row, row.peer.as_ref()?))).collect();
    let mut body = text(16.0, 26, "font-size=\"15\" font-weight=\"bold\"", "Median time; shorter is better");
    let peer_name = compared.first().map_or("no peer", |(_, peer)| &peer.peer);
    for (x, colour, name) in [(16.0, OURS, "Forkling"), (120.0, PEER, peer_name)] {
        body += &(bar(x, 38, 13.0, colour) + &text(x + 19.0, 49, "", name));
    }
    let mut y = 70;
    for (row, peer) in &compared {
        body += &text(16.0, y + 19, "", &row.name);
        for (y, time, colour) in [(y, row.p50, OURS), (y + 15, peer.peer_p50, PEER)] {
            let width = LONGEST_BAR * time / row.p50.max(peer.peer_p50);
            body +=
                &(bar(170.0, y, width, colour) + &text(176.0 + width, y + 11, "", &format!("{time:.1} ms")));
        }
        body +=
            &text(744.0, y + 19, "text-anchor=\"end\" font-weight=\"bold\"", &format!("{:.1}×", peer.ratio));
        y += 40;
    }
    for setting in
        BTreeSet::from_iter(compared.iter().map(|(row, _)| format!("{}, on {}", row.guest, row.host)))
    {
        y += 16;
        body += &text(16.0, y, "font-size=\"10\" fill=\"#555\"", &setting);
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"760\" height=\"{}\" font-family=\"sans-serif\" \
         font-size=\"12\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n",
        y + 14
    )
}
