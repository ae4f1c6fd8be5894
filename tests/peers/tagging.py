"""seqeval's scores, and the entities of Transformers' pipeline."""


def report_scores(actual, predicted):
    from seqeval.metrics import classification_report

    return classification_report(actual, predicted, output_dict=True)


def find_entities(directory, texts):
    from transformers import pipeline

    found = pipeline("token-classification", str(directory), aggregation_strategy="first")(texts)
    return [[(e["start"], e["end"], e["entity_group"], float(e["score"])) for e in each] for each in found]
