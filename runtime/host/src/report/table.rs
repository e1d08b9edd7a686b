//! Text in aligned columns.

use std::fmt;

/// Rows under a heading. The first column is aligned to the left, and the others to the right.
#[derive(Clone, Debug)]
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(heading: &[&str]) -> Self {
        let heading = heading.iter().map(|&title| title.to_owned()).collect();
        Self {
            rows: vec![heading],
        }
    }

    /// Adds a row. Control characters in its cells are shown, not obeyed.
    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        let text = |cell: &&dyn fmt::Display| visible(&cell.to_string());
        self.rows.push(cells.iter().map(text).collect());
    }

    /// A number to three significant digits or more, or `-` for none.
    pub fn figure(value: impl Into<Option<f64>>) -> String {
        match value.into() {
            None => "-".to_owned(),
            Some(0.0) => "0".to_owned(),
            Some(value) => {
                let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) as usize;
                format!("{value:.decimals$}")
            }
        }
    }
}

/// `text` with its control characters spelt out, which a terminal would obey and XML refuses.
pub(crate) fn visible(text: &str) -> String {
    let spell = |c: char| match c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(spell).collect()
}

/// Breaks `text` at spaces into lines of at most `width` characters, but for longer words.
pub(crate) fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        let fits = |line: &&mut String| line.chars().count() + 1 + word.chars().count() <= width;
        match lines.last_mut().filter(fits) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column| {
            let cells = self.rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell: &String| cell.chars().count()).max()
        };
        let widths: Vec<_> = (0..).map_while(width).collect();
        for row in &self.rows {
            for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
                match column {
                    0 => write!(f, "{cell:width$}")?,
                    _ => write!(f, "  {cell:>width$}")?,
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
