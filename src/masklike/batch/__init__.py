"""Segment many images into a resumable output directory.

`discover` lists the images, `job` processes one image, `runner` runs tasks concurrently on an executor,
`folder` stores the results, `report` summarizes them, and `run` combines these steps in `segment_folder`.
"""
