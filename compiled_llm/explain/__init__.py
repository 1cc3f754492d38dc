"""`compiled-llm explain`: a dump and a measured profile, as one report and one page."""
