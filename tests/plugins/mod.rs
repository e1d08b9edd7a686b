//! Finding and loading plugins, and what the host makes of their answers.

mod answers;
mod both_ways;
mod loading;
