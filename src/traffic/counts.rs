//! Reads exact counts: the CSV that `/traffic` returns.

use anyhow::{Context, Result, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use super::Traffic;
use crate::settings::MAX_STEP_TOKENS;

const COLUMNS: [&str; 3] = ["phase", "tokens", "steps"];

/// A spreadsheet may have saved the file with any of these.
const DELIMITERS: [u8; 3] = *b",;\t";

pub fn parse(text: &str) -> Result<Traffic> {
    let (columns, rows) = DELIMITERS.into_iter().find_map(|delimiter| table(text, delimiter)).context(
        "it is neither /traffic, which has the columns phase, tokens and steps, nor a /metrics page",
    )?;
    let mut traffic = Traffic::default();
    for row in rows.filter(|row| row.iter().any(|cell| !cell.is_empty())) {
        add_row(&mut traffic, columns.map(|column| row.get(column).unwrap_or_default()))
            .with_context(|| format!("line {}", row.position().map_or(0, csv::Position::line)))?;
    }
    Ok(traffic)
}

/// Where each column is, and the rows after the header.
fn table(text: &str, delimiter: u8) -> Option<([usize; 3], impl Iterator<Item = StringRecord>)> {
    let mut reader = ReaderBuilder::new();
    reader.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    // Only ragged rows and bad UTF-8 are errors, and neither can occur here.
    let mut rows = reader.from_reader(text.as_bytes()).into_records().flatten();
    let columns = rows.find_map(|row| {
        let [phase, tokens, steps] =
            COLUMNS.map(|name| row.iter().position(|cell| cell.eq_ignore_ascii_case(name)));
        Some([phase?, tokens?, steps?])
    })?;
    // Several servers' files may have been joined, each with its header.
    let is_header =
        move |row: &StringRecord| row.get(columns[0]).is_some_and(|it| it.eq_ignore_ascii_case("phase"));
    Some((columns, rows.filter(move |row| !is_header(row))))
}

fn add_row(traffic: &mut Traffic, [phase, tokens, steps]: [&str; 3]) -> Result<()> {
    let count = |name: &str, cell: &str| {
        cell.parse::<u64>().ok().with_context(|| format!("{name} is `{cell}`, but must be digits alone"))
    };
    let known = phase.to_lowercase().parse().ok();
    let phase = known.with_context(|| format!("phase is `{phase}`, but must be decode or mixed"))?;
    let tokens = count("tokens", tokens)? as usize;
    ensure!(
        (1..=MAX_STEP_TOKENS).contains(&tokens),
        "tokens is {tokens}, but must be from 1 to {MAX_STEP_TOKENS}"
    );
    traffic.add(phase, tokens, count("steps", steps)? as f64);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_and_resaved_files_give_the_same_counts() {
        let plain = parse("phase,tokens,steps\ndecode,3,10\nmixed,700,2\n").unwrap();
        assert_eq!((plain.steps(), plain.0.len()), (12.0, 2));
        for text in [
            "phase,tokens,steps\ndecode,3,4\nphase,tokens,steps\ndecode,3,6\nmixed,700,2",
            "Monday\r\n\r\nSteps;Phase;Tokens;Note\r\n10; Decode ;\"3\";busy\r\n;;;\r\n2;mixed;700\r\n",
        ] {
            assert_eq!(parse(text).unwrap(), plain, "{text}");
        }
    }
}
