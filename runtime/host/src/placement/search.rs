//! Finds the best combination of alternatives.
//!
//! Tenants choose by falling priority and then by name. Each takes its first alternative that
//! leaves the later ones some alternative of theirs, so the lowest priority falls back first.

use super::round::{Question, Refusal, Round};
use crate::config::ConfigError;

/// The rounds that may be spent on going back. Most configs need a handful.
const SPARE_ROUNDS: usize = 300;

/// A round without refusals, and for each tenant what ruled out its earlier alternatives.
pub struct Solution<'a> {
    pub round: Round<'a>,
    pub passed_over: Vec<Vec<Refusal>>,
}

/// The state of a search.
struct Search<'a> {
    question: &'a Question<'a>,
    /// The tenants that have several alternatives, in the order of choosing.
    choosers: Vec<usize>,
    choices: Vec<Option<usize>>,
    passed_over: Vec<Vec<Refusal>>,
}

enum Outcome {
    Found,
    /// With the refusals that came nearest to a solution.
    Impossible(Vec<Refusal>),
}

pub fn best<'a>(question: &'a Question<'a>) -> Result<Solution<'a>, ConfigError> {
    let tenants = question.tenants;
    let passed_over = vec![Vec::new(); tenants.len()];
    let round = Round::run(question, &vec![Some(0); tenants.len()])?;
    if round.refusals.is_empty() {
        return Ok(Solution { round, passed_over });
    }

    let has_choice = |tenant: &usize| tenants[*tenant].alternatives.len() > 1;
    let fixed = (0..tenants.len()).map(|tenant| (!has_choice(&tenant)).then_some(0));
    let mut search = Search {
        question,
        choosers: (0..tenants.len()).filter(has_choice).collect(),
        choices: fixed.collect(),
        passed_over,
    };
    if let Outcome::Impossible(refusals) = search.go_back_and_forth()? {
        return Err(failure(question, &refusals));
    }
    Ok(Solution {
        round: Round::run(question, &search.choices)?,
        passed_over: search.passed_over,
    })
}

impl Search<'_> {
    /// Tries every combination in order. Those without a choice are in every round, and the others
    /// join one at a time.
    fn go_back_and_forth(&mut self) -> Result<Outcome, ConfigError> {
        let refusals = Round::run(self.question, &self.choices)?.refusals;
        if !refusals.is_empty() {
            return Ok(Outcome::Impossible(refusals));
        }
        let alternatives = self.choosers.iter().map(|&t| self.alternatives(t));
        let mut rounds_left = SPARE_ROUNDS + alternatives.sum::<usize>();
        let (mut depth, mut deepest, mut dead_end) = (0, 0, Vec::new());
        while let Some(&tenant) = self.choosers.get(depth) {
            if self.passed_over[tenant].len() < self.alternatives(tenant) {
                rounds_left = rounds_left.saturating_sub(1);
                depth += usize::from(self.try_next(tenant)?);
                continue;
            }
            let refusals = std::mem::take(&mut self.passed_over[tenant]);
            if depth >= deepest {
                (deepest, dead_end) = (depth, refusals.clone());
            }
            match (depth, rounds_left) {
                (0, _) => return Ok(Outcome::Impossible(dead_end)),
                (_, 0) => return self.climb_from_last_resorts(),
                _ => depth -= 1,
            }
            self.choices[tenant] = None;
            self.passed_over[self.choosers[depth]].extend(refusals.last().cloned());
        }
        Ok(Outcome::Found)
    }

    /// For when the combinations are too many. Everyone starts at their last alternative, and each
    /// in turn moves up as far as the others let it. That is the same answer where each list goes
    /// from the most demanding to the least.
    fn climb_from_last_resorts(&mut self) -> Result<Outcome, ConfigError> {
        for &tenant in &self.choosers {
            self.choices[tenant] = Some(self.alternatives(tenant) - 1);
            self.passed_over[tenant].clear();
        }
        let refusals = Round::run(self.question, &self.choices)?.refusals;
        if !refusals.is_empty() {
            return Ok(Outcome::Impossible(refusals));
        }
        for tenant in self.choosers.clone() {
            while !self.try_next(tenant)? {
                // Its last one worked a moment ago, so only a placer that is not pure gets here.
                if self.passed_over[tenant].len() == self.alternatives(tenant) {
                    return Ok(Outcome::Impossible(self.passed_over[tenant].clone()));
                }
            }
        }
        Ok(Outcome::Found)
    }

    /// Whether the first alternative that `tenant` has not passed over works. If not, it now has.
    fn try_next(&mut self, tenant: usize) -> Result<bool, ConfigError> {
        self.choices[tenant] = Some(self.passed_over[tenant].len());
        let refusals = Round::run(self.question, &self.choices)?.refusals;
        let own = refusals.iter().find(|refusal| refusal.tenant == tenant);
        self.passed_over[tenant].extend(own.or(refusals.first()).cloned());
        Ok(refusals.is_empty())
    }

    fn alternatives(&self, tenant: usize) -> usize {
        self.question.tenants[tenant].alternatives.len()
    }
}

/// An error at the `place` of the first tenant refused, with a line for each refusal.
fn failure(question: &Question, refusals: &[Refusal]) -> ConfigError {
    const MAX_LINES: usize = 8;
    let line = |refusal: &Refusal| {
        let tenant = &question.tenants[refusal.tenant];
        let place = &tenant.alternatives[refusal.alternative];
        let origin = tenant
            .overridden_by
            .as_ref()
            .map(|name| format!(" from {name}"));
        let (origin, reason) = (origin.unwrap_or_default(), &refusal.reason);
        format!("{tenant} cannot have {place}{origin}: {reason}")
    };
    let mut lines: Vec<String> = refusals.iter().take(MAX_LINES).map(line).collect();
    if refusals.len() > MAX_LINES {
        lines.push(format!("and {} more", refusals.len() - MAX_LINES));
    }
    match &question.tenants[refusals[0].tenant] {
        tenant if tenant.overridden_by.is_some() => ConfigError::new(lines.join("\n")),
        tenant => question.config.error_at(&tenant.keys(), lines.join("\n")),
    }
}
