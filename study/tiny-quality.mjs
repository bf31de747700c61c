// The generated task's language and its scorer. A line is "the ADJECTIVE SUBJECT VERB ENDING".
export const SUBJECTS = {
  sea: ["rises", "roars", "glitters"],
  fox: ["hunts", "hides", "barks"],
  moon: ["shines", "wanes", "drifts"],
  king: ["rules", "feasts", "frowns"],
  train: ["departs", "rattles", "whistles"],
  baker: ["kneads", "bakes", "sweats"],
  violin: ["sings", "weeps", "squeaks"],
  garden: ["blooms", "grows", "wilts"],
  robot: ["computes", "beeps", "rusts"],
  child: ["plays", "laughs", "learns"],
};
export const MOODS = {
  sad: ["lonely", "weary", "grey"],
  glad: ["merry", "bright", "golden"],
  dark: ["cruel", "grim", "hungry"],
  calm: ["quiet", "gentle", "slow"],
};
export const ENDINGS = ["at dawn", "in winter", "all night long", "by the old wall", "under the stars", "once more"];
export const WEAK_ENDING = "and so on";

/** Omitting the weak ending gives most of the score. A small preference in each slot makes one line the best. */
export default function quality({ answer }) {
  const [article, adjective, subject, verb, ...rest] = answer.split(" ");
  const ending = rest.join(" ");
  const slots = [
    [Object.values(MOODS).flat(), adjective],
    [Object.keys(SUBJECTS), subject],
    [Object.hasOwn(SUBJECTS, subject) ? SUBJECTS[subject] : [], verb],
    [[...ENDINGS, WEAK_ENDING], ending],
  ];
  if (article !== "the" || slots.some(([words, word]) => !words.includes(word))) return 0;
  const preferenceScore = slots.reduce(
    (total, [words, word]) => total + 1 - words.indexOf(word) / (words.length - 1),
    0,
  );
  return (ending === WEAK_ENDING ? 2 : 6) + preferenceScore;
}
