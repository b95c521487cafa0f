from django.apps import AppConfig


class Site(AppConfig):
    name, label = "tests.django_site", "site"
