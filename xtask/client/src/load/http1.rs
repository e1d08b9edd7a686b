//! Where a response of HTTP/1.1 ends.

use anyhow::{Context, Result, bail};

use crate::caller::Protocol;

pub struct Http1 {
    request: Vec<u8>,
    head: Vec<u8>,
    /// Once the head is whole: whether it promises outputs, and how many bytes are to come.
    body: Option<(bool, usize)>,
}

impl Http1 {
    pub fn new(request: Vec<u8>) -> Self {
        let (head, body) = Default::default();
        Self {
            request,
            head,
            body,
        }
    }
}

impl Protocol for Http1 {
    fn request(&mut self) -> &[u8] {
        &self.request
    }

    fn take(&mut self, mut bytes: &[u8]) -> Result<Option<bool>> {
        loop {
            if let Some((is_answered, left)) = &mut self.body {
                *left = (left.checked_sub(bytes.len())).context("a body is too long")?;
                let end = (*left == 0).then_some(*is_answered);
                return Ok(end.inspect(|_| self.body = None));
            }
            let Some(&byte) = bytes.split_off_first() else {
                return Ok(None);
            };
            self.head.push(byte);
            if self.head.ends_with(b"\r\n\r\n") {
                self.body = Some(read_head(str::from_utf8(&self.head)?, bytes)?);
                self.head.clear();
            }
        }
    }
}

fn read_head(head: &str, body: &[u8]) -> Result<(bool, usize)> {
    let is_answered = match head.split(' ').nth(1) {
        Some("200") => true,
        Some("503") => false,
        _ => bail!("{head}{}", String::from_utf8_lossy(body)),
    };
    let length = (head.lines()).find_map(|line| line.strip_prefix("content-length: "));
    Ok((is_answered, length.context("no length")?.parse()?))
}
