//! Rectangles of SVG that know their size, and the few ways to put them together.

use crate::report::{visible, wrap};

/// Between cores, and between frames.
pub const GAP: u32 = 6;

/// How a frame or a text looks.
#[derive(Clone, Copy)]
pub enum Style {
    Title,
    Legend,
    Number,
    /// The number of a CPU that is not allowed.
    Barred,
    Package,
    Node,
    Cache,
    Cluster,
    /// A label with no frame.
    Plain,
}

impl Style {
    pub fn padding(self) -> u32 {
        match self {
            Self::Plain => 0,
            Self::Cluster => 4,
            _ => 8,
        }
    }

    fn font_size(self) -> u32 {
        match self {
            Self::Title => 15,
            Self::Legend => 13,
            Self::Cluster | Self::Plain => 11,
            _ => 12,
        }
    }

    fn text(self) -> &'static str {
        match self {
            Self::Title => r##"fill="#1b1f24" font-weight="bold""##,
            Self::Legend => r##"fill="#1b1f24""##,
            Self::Number => r##"fill="#1b1f24" text-anchor="middle""##,
            Self::Barred => {
                r##"fill="#8a939d" text-anchor="middle" text-decoration="line-through""##
            }
            _ => r##"fill="#4a535d""##,
        }
    }

    fn frame(self) -> &'static str {
        match self {
            Self::Package => r##"fill="#f6f7f9" stroke="#7b858f""##,
            Self::Node => r##"fill="none" stroke="#7b858f" stroke-dasharray="4 3""##,
            Self::Cache => r##"fill="#fff" stroke="#aab2bb""##,
            Self::Cluster => r##"fill="none" stroke="#ccd2d8""##,
            _ => r#"fill="none""#,
        }
    }

    /// A generous guess at a character's width, since the reader's font is not ours to choose.
    fn advance(self) -> u32 {
        match self {
            Self::Title => 10,
            _ => (self.font_size() * 3).div_ceil(5),
        }
    }
}

#[derive(Default)]
pub struct Block {
    width: u32,
    height: u32,
    /// Drawn from (0, 0).
    svg: String,
}

impl Block {
    /// `text`, on as many lines as it needs to stay within `width`.
    pub fn text(text: &str, style: Style, width: u32) -> Self {
        let (size, advance) = (style.font_size(), style.advance());
        let line = |line: String| Self {
            width: width.min(line.chars().count() as u32 * advance),
            height: size + 4,
            svg: text_element(0, size, &line, style),
        };
        let room = (width / advance) as usize;
        // A list of CPUs can be one word that is wider than the page.
        let cut = |line: &String| -> Vec<String> {
            let characters: Vec<char> = line.chars().collect();
            characters.chunks(room).map(String::from_iter).collect()
        };
        let lines = wrap(&visible(text), room);
        Self::column(lines.iter().flat_map(cut).map(line), 0)
    }

    /// A rectangle in upright stripes, each with the given attributes, and a label on them.
    pub fn cell(
        (width, height): (u32, u32),
        stripes: &[String],
        label: &str,
        style: Style,
    ) -> Self {
        let mut svg = format!(r##"<rect width="{width}" height="{height}" fill="#fff"/>"##);
        let edge = |stripe: u32| stripe * width / stripes.len() as u32;
        for (stripe, fill) in (0..).zip(stripes) {
            let (x, width) = (edge(stripe), edge(stripe + 1) - edge(stripe));
            svg += &format!(r#"<rect x="{x}" width="{width}" height="{height}" {fill}/>"#);
        }
        svg += &text_element(width / 2, height / 2 + 4, label, style);
        Self { width, height, svg }
    }

    /// Left to right, starting a new row wherever `width` would be passed.
    pub fn flow(blocks: impl IntoIterator<Item = Self>, width: u32, gap: u32) -> Self {
        let (mut all, mut x, mut y) = (Self::default(), 0, 0);
        for block in blocks {
            if x > 0 && x + block.width > width {
                (x, y) = (0, all.height + gap);
            }
            all.put(&block, x, y);
            x += block.width + gap;
        }
        all
    }

    pub fn column(blocks: impl IntoIterator<Item = Self>, gap: u32) -> Self {
        Self::flow(blocks, 0, gap)
    }

    pub fn outlined(mut self) -> Self {
        self.svg += &self.rectangle(0, r##"fill="none" stroke="#59626c""##);
        self
    }

    pub fn framed(self, label: &str, style: Style) -> Self {
        let (label, padding) = (Self::text(label, style, u32::MAX), style.padding());
        let top = padding / 2 + label.height + 2;
        let mut frame = Self {
            width: self.width.max(label.width) + 2 * padding,
            height: top + self.height + padding,
            svg: String::new(),
        };
        frame.svg = frame.rectangle(5, style.frame());
        frame.put(&label, padding, padding / 2);
        frame.put(&self, padding, top);
        frame
    }

    /// A whole file, on white, so that it reads on a dark page too.
    pub fn into_document(self, margin: u32) -> String {
        let mut page = Self::default();
        page.put(&self, margin, margin);
        let (width, height) = (page.width + margin, page.height + margin);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" font-family=\"DejaVu Sans, Arial, sans-serif\">\n\
             <rect width=\"{width}\" height=\"{height}\" fill=\"#fff\"/>\n{}</svg>\n",
            page.svg
        )
    }

    fn put(&mut self, block: &Self, x: u32, y: u32) {
        self.width = self.width.max(x + block.width);
        self.height = self.height.max(y + block.height);
        self.svg += &match (x, y) {
            (0, 0) => block.svg.clone(),
            _ => format!("<g transform=\"translate({x} {y})\">{}</g>\n", block.svg),
        };
    }

    fn rectangle(&self, radius: u32, attributes: &str) -> String {
        let Self { width, height, .. } = self;
        format!(r#"<rect width="{width}" height="{height}" rx="{radius}" {attributes}/>"#)
    }
}

fn text_element(x: u32, y: u32, text: &str, style: Style) -> String {
    let text = text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    let (size, attributes) = (style.font_size(), style.text());
    format!(r#"<text x="{x}" y="{y}" font-size="{size}" {attributes}>{text}</text>"#)
}
