"""Read-only views of a deployment, as HTML that loads nothing: pages for the server, and one file for `report`."""
