// One chat that is open in two tabs. Each tab takes in what the other has saved, so that neither undoes its work.

/** Alters `ours`. Returns whether it holds something that `saved` lacks. `writing` is the turn that we are answering. */
export function merge(ours, saved, writing) {
  // The draft, the options and the version on screen are those of the tab that was used last.
  const usedLast = (ours.touched ?? 0) > (saved.touched ?? 0);
  const turns = new Map(saved.turns.map((turn) => [turn.id, turn]));
  const isAhead = (turn) => {
    if (turns.has(turn.id)) return progressOf(turn) > progressOf(turns.get(turn.id));
    return usedLast || progressOf(turn) > 0; // else it was refused, and the other tab has taken it back
  };
  const ahead = ours.turns.filter((turn) => turn === writing || isAhead(turn));
  const seen = new Set((usedLast ? ours : saved).turns.map((turn) => turn.id));
  for (const turn of ahead) turns.set(turn.id, turn);
  Object.assign(ours, usedLast ? {} : saved, { turns: [...turns.values()] });
  // No arrow would lead to an answered turn that follows the last on screen, and that the tab used last never saw.
  for (const turn of ours.turns) {
    if (turn.parent === ours.last && !seen.has(turn.id) && progressOf(turn) > 0) ours.last = turn.id;
  }
  return usedLast || ahead.length > 0;
}

function progressOf({ answer }) {
  return answer.text.length + answer.thoughts.length + (answer.end ? 1 : 0);
}
