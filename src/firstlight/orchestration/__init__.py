"""What the DAGs and the pipelines stand on: Airflow says when, Kubeflow Pipelines says where."""
