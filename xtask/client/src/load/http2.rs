//! As much of HTTP/2 (RFC 9113) and HPACK (RFC 7541) as repeats one gRPC call.
//!
//! Headers that come back are not decoded, so every failure looks like a refusal. A request must fit
//! the server's first window, or the server ends the connection.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;

use crate::caller::Protocol;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEAD: usize = 9;
/// What every peer takes.
const FRAME_BYTES: usize = 16 << 10;
/// For windows and frames that come back: as large as gRPC's own clients soon make theirs.
const ROOM_BYTES: u32 = 4 << 20;
const FIRST_WINDOW_BYTES: u32 = 65_535;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

const INITIAL_WINDOW_SIZE: u8 = 4;
const MAX_FRAME_SIZE: u8 = 5;

const FIELDS: [(&str, &str); 6] = [
    (":method", "POST"),
    (":scheme", "http"),
    (":authority", "x"),
    (":path", "/inference.GRPCInferenceService/ModelInfer"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
];
const LITERAL_TO_KEEP: u8 = 0x40;
const INDEXED: u8 = 0x80;
/// The index of the field that was kept last.
const NEWEST: u8 = 62;

#[derive(Default)]
pub struct Http2 {
    message: Bytes,
    calls: u32,
    out: Vec<u8>,
    /// The frame that is arriving: its head, and how much of its payload is to come.
    head: Vec<u8>,
    left: usize,
    /// The bytes of the answer so far, which the connection's window is owed.
    received: u32,
}

impl Http2 {
    /// Exchanges settings, and is ready to send `message` again and again.
    pub fn greet(socket: &mut TcpStream, message: Bytes) -> Result<Self> {
        let setting = |id| [&[0, id][..], &ROOM_BYTES.to_be_bytes()].concat();
        let settings = [INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE].map(setting).concat();
        let mut out = PREFACE.to_vec();
        put(&mut out, SETTINGS, 0, 0, &settings);
        widen(&mut out, ROOM_BYTES - FIRST_WINDOW_BYTES);
        socket.write_all(&out)?;

        let mut head = [0; FRAME_HEAD];
        socket.read_exact(&mut head)?;
        ensure!(head[3] == SETTINGS, "the server sent no settings");
        socket.read_exact(&mut vec![0; payload_len(&head)])?;
        out.clear();
        put(&mut out, SETTINGS, ACK, 0, &[]);
        socket.write_all(&out)?;
        Ok(Self {
            message,
            ..Self::default()
        })
    }

    /// A whole frame has come. True if that ends the call.
    fn end_frame(&mut self) -> Result<bool> {
        let (len, kind, flags) = (payload_len(&self.head), self.head[3], self.head[4]);
        self.head.clear();
        match kind {
            DATA => self.received += len as u32,
            HEADERS => return Ok(flags & END_STREAM != 0),
            SETTINGS | WINDOW_UPDATE => {}
            _ => bail!("the server sent a frame of type {kind}"),
        }
        Ok(false)
    }
}

impl Protocol for Http2 {
    fn request(&mut self) -> &[u8] {
        let (out, stream) = (&mut self.out, 2 * self.calls + 1);
        out.clear();
        widen(out, std::mem::take(&mut self.received));
        put(out, HEADERS, END_HEADERS, stream, &fields(self.calls == 0));
        let mut pieces = self.message.chunks(FRAME_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let flags = pieces.peek().map_or(END_STREAM, |_| 0);
            put(out, DATA, flags, stream, piece);
        }
        self.calls += 1;
        out
    }

    fn take(&mut self, mut bytes: &[u8]) -> Result<Option<bool>> {
        let mut has_ended = false;
        while !bytes.is_empty() {
            if self.head.len() < FRAME_HEAD {
                self.head.extend(bytes.split_off_first());
                if self.head.len() < FRAME_HEAD {
                    continue;
                }
                self.left = payload_len(&self.head);
            }
            let len = self.left.min(bytes.len());
            (bytes, self.left) = (&bytes[len..], self.left - len);
            if self.left == 0 {
                has_ended |= self.end_frame()?;
            }
        }
        Ok(has_ended.then_some(self.received > 0))
    }
}

/// Like any client's, they are spelled out once and then named by their indices.
fn fields(is_first: bool) -> Vec<u8> {
    if !is_first {
        let ages = (0..FIELDS.len() as u8).rev();
        return ages.map(|age| INDEXED | (NEWEST + age)).collect();
    }
    let mut block = Vec::new();
    for (name, value) in FIELDS {
        block.push(LITERAL_TO_KEEP);
        for text in [name, value] {
            block.push(text.len() as u8);
            block.extend(text.as_bytes());
        }
    }
    block
}

fn widen(out: &mut Vec<u8>, bytes: u32) {
    if bytes > 0 {
        put(out, WINDOW_UPDATE, 0, 0, &bytes.to_be_bytes());
    }
}

fn put(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    out.extend([kind, flags]);
    out.extend(stream.to_be_bytes());
    out.extend(payload);
}

fn payload_len(head: &[u8]) -> usize {
    u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize
}
