"""Writes reference.json from scikit-learn, trueskill and sentence-transformers."""

import json
import math
from pathlib import Path

import numpy as np
import trueskill
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

random = np.random.default_rng(0)


def fit_style_control() -> dict:
    battles = []
    for row in range(90):
        model, count = row % 3, int(random.choice([2, 4, 6]))
        features = (random.normal(size=4) * [0.3, 0.01, 0.02, 0.01] + [0.2 * model, 0, 0, 0]).round(4)
        probability = 1 / (1 + math.exp(0.8 - 0.4 * model - 2 * features[0]))
        win_rate = random.binomial(2 * count, probability) / (2 * count)
        battles.append({"model": model, "count": count, "winRate": win_rate, "features": features.tolist()})
    single = [battle for battle in battles for _ in range(battle["count"])]
    z = np.array([battle["features"] for battle in single])
    x = np.hstack([np.eye(3)[[battle["model"] for battle in single]], (z - z.mean(0)) / z.std(0, ddof=1)])
    win_rate = np.array([battle["winRate"] for battle in single])
    fit = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-12, max_iter=10_000)
    fit.fit(np.vstack([x, x]), [1] * len(x) + [0] * len(x), sample_weight=np.concatenate([win_rate, 1 - win_rate]))
    return {"battles": battles, "winRates": (1 / (1 + np.exp(-fit.coef_[0, :3]))).tolist()}


def compute_ratings() -> dict:
    env = trueskill.TrueSkill(mu=1200, sigma=400, beta=200, tau=4, draw_probability=0, backend="scipy")
    # The package cannot rate a draw of probability 0, so draws take one just above it.
    drawing = trueskill.TrueSkill(mu=1200, sigma=400, beta=200, tau=4, draw_probability=1e-5, backend="scipy")
    skills = {name: env.create_rating() for name in "abcd"}
    matches = []
    for index in range(60):
        a, b = (str(name) for name in random.choice(list(skills), 2, replace=False))
        margin = 0 if index % 13 == 12 else int(random.integers(-30, 30)) + 12 * (ord(b) - ord(a))
        matches.append({"a": a, "b": b, "margin": margin})
        winner, loser = (b, a) if margin < 0 else (a, b)
        for _ in range(max(1, min(4, math.ceil(4 * abs(margin) / 45)))):
            rated = (env if margin else drawing).rate([[skills[winner]], [skills[loser]]], [0, 1 if margin else 0])
            (skills[winner],), (skills[loser],) = rated
    return {"matches": matches, "skills": {name: [skill.mu, skill.sigma] for name, skill in skills.items()}}


def compute_emb() -> dict:
    answers = ["The tide took the boat at dawn.", "At dawn the sea stole our boat.", "Bake it for an hour.", "雨停了。"]
    model = SentenceTransformer("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    vectors = model.encode(answers)
    distances = 1 - model.similarity(vectors, vectors).numpy()[np.triu_indices(len(answers), 1)]
    return {"answers": answers, "emb": 100 * float(distances.mean())}


reference = {"style": fit_style_control(), "rating": compute_ratings(), "emb": compute_emb()}
Path(__file__).with_name("reference.json").write_text(json.dumps(reference, ensure_ascii=False) + "\n")
