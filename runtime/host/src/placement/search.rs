//! Finds the best combination of alternatives.
//!
//! Tenants choose by falling priority and then by name. Each takes its first alternative that
//! leaves the later ones some alternative of theirs, so the lowest priority falls back first.

use super::round::{Question, Refusal, Round};
use crate::config::ConfigError;

/// The rounds that may be spent on going back. Configs that people write need a handful.
const SPARE_ROUNDS: usize = 2000;

/// A round without refusals, and for each tenant what ruled out its earlier alternatives.
pub struct Solution<'a> {
    pub round: Round<'a>,
    pub passed_over: Vec<Vec<Refusal>>,
}

pub fn best<'a>(question: &'a Question<'a>) -> Result<Solution<'a>, ConfigError> {
    let tenants = question.tenants;
    let mut passed_over = vec![Vec::new(); tenants.len()];
    let round = Round::run(question, &vec![Some(0); tenants.len()])?;
    if round.refusals.is_empty() {
        return Ok(Solution { round, passed_over });
    }

    // Those without a choice are in every round. The others join one at a time.
    let has_choice = |tenant: &usize| tenants[*tenant].alternatives.len() > 1;
    let choosers: Vec<usize> = (0..tenants.len()).filter(has_choice).collect();
    let fixed = (0..tenants.len()).map(|tenant| (!has_choice(&tenant)).then_some(0));
    let mut choices: Vec<Option<usize>> = fixed.collect();
    let mut round = Round::run(question, &choices)?;
    if !round.refusals.is_empty() {
        return Err(failure(question, &round.refusals));
    }

    let alternatives = choosers.iter().map(|&t| tenants[t].alternatives.len());
    let mut rounds_left = SPARE_ROUNDS + alternatives.sum::<usize>();
    let (mut depth, mut deepest) = (0, 0);
    let mut dead_end = Vec::new();
    while let Some(&tenant) = choosers.get(depth) {
        let next = passed_over[tenant].len();
        if next == tenants[tenant].alternatives.len() {
            let refusals = std::mem::take(&mut passed_over[tenant]);
            if depth >= deepest {
                (deepest, dead_end) = (depth, refusals.clone());
            }
            if depth == 0 || rounds_left == 0 {
                return Err(failure(question, &dead_end));
            }
            choices[tenant] = None;
            depth -= 1;
            passed_over[choosers[depth]].extend(refusals.last().cloned());
            continue;
        }
        choices[tenant] = Some(next);
        rounds_left = rounds_left.saturating_sub(1);
        round = Round::run(question, &choices)?;
        let own = round
            .refusals
            .iter()
            .find(|refusal| refusal.tenant == tenant);
        match own.or(round.refusals.first()) {
            Some(refusal) => passed_over[tenant].push(refusal.clone()),
            None => depth += 1,
        }
    }
    Ok(Solution { round, passed_over })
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
