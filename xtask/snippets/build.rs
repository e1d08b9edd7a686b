//! Writes each page's Rust blocks as one expression. A block that starts no host goes on from the
//! page's first.

use std::path::Path;
use std::{env, fs};

const PAGES: [(&str, &str); 3] = [
    ("../../README.md", "readme.rs"),
    ("../../docs/library.md", "library.rs"),
    ("../../docs/auto.md", "auto.rs"),
];

fn main() {
    let out = env::var_os("OUT_DIR").expect("Cargo sets it");
    for (page, file) in PAGES {
        println!("cargo::rerun-if-changed={page}");
        let text = fs::read_to_string(page).expect("the page is there");
        let blocks = text.split("```").skip(1).step_by(2);
        let blocks: Vec<_> = blocks.filter_map(|it| it.strip_prefix("rust")).collect();
        assert!(!blocks.is_empty(), "{page} has no Rust");
        let scope = |block: &&str| match block.contains("Host::") {
            true => format!("{{{block}}}"),
            false => format!("{{{}{{{block}}}}}", blocks[0]),
        };
        let scopes: String = blocks.iter().map(scope).collect();
        fs::write(Path::new(&out).join(file), format!("{{{scopes}}}"))
            .expect("OUT_DIR is writable");
    }
}
