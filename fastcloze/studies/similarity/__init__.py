"""Word similarity in context (SemEval-2020 Task 3), by BERT and by dependencies."""
